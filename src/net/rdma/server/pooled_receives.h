// The receive buffers that the channels of one worker share on one device.
#pragma once

#include <memory>

#include "net/rdma/queues/receive_pool.h"

namespace farblock::net::rdma {

/// A buffer is posted again in the poll that takes its message, so the pool need not cover all that
/// the peers may send ahead. If it does run empty, their devices send again a moment later. The
/// queue exists only while it has channels. Thread: its worker's.
class PooledReceives final : public SharedReceiveQueue {
 public:
  /// Returns null if the device has no shared receive queues, or is iWARP, where a message that
  /// finds no buffer ends its connection.
  static Result<std::unique_ptr<PooledReceives>> create(const ProtectionDomain& pd,
                                                        std::uint32_t message_bytes);
  PooledReceives(const ProtectionDomain& pd, std::uint32_t max_buffers, std::uint32_t message_bytes)
      : SharedReceiveQueue(pd, max_buffers, message_bytes) {}

  [[nodiscard]] bool has_room() const { return !broken && kBaseBuffers + channels_ < capacity(); }
  /// Adds a channel whose peer may send `receives` messages ahead.
  Result<> join(std::uint32_t receives);
  /// The channel's queue pair must be gone, and its completions polled.
  void leave(std::uint32_t receives);

 private:
  /// Each channel adds one more, because a peer can hold a buffer by stalling inside a message.
  static constexpr std::uint32_t kBaseBuffers = 512;
  static constexpr std::uint32_t kMaxBuffers = 2048;
  static constexpr std::uint32_t kGrowthBuffers = 32;

  Result<> grow();

  std::uint32_t channels_ = 0;
  std::uint32_t receives_ = 0;  // Of all channels.
};

}  // namespace farblock::net::rdma
