// A completion queue that several links share, and the identifiers of their work requests.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "net/rdma/device/device.h"
#include "net/rdma/device/handles.h"

namespace farblock::net::rdma {

/// A work request's identifier. A failed completion carries no opcode, so the kind is in here.
struct WorkTag {
  enum class Kind : std::uint8_t { kSend, kReceive, kSharedReceive };

  static WorkTag unpack(std::uint64_t id) {
    return {static_cast<Kind>(id >> 56), static_cast<std::uint32_t>(id >> 32) & 0xffffff,
            static_cast<std::uint32_t>(id)};
  }
  [[nodiscard]] std::uint64_t pack() const {
    return static_cast<std::uint64_t>(kind) << 56 | std::uint64_t{link_index} << 32 | number;
  }

  Kind kind = Kind::kSend;
  std::uint32_t link_index = 0;  ///< In the DevicePollGroup. A shared receive has none.
  std::uint32_t number = 0;      ///< Of the send or the receive buffer.
};

/// For a completion that has failed.
Error explain(ibv_wc_status status);

/// Thread: its worker's.
class CompletionQueue {
 public:
  /// Identifies the completions that were in the queue at some moment.
  enum class Position : std::uint64_t {};

  /// `headroom` entries of `capacity` are never reserved. `cpu` is the polling core, if fixed.
  static Result<std::unique_ptr<CompletionQueue>> create(const Device& device,
                                                         ibv_comp_channel* channel,
                                                         std::uint32_t capacity,
                                                         std::uint32_t headroom,
                                                         std::optional<unsigned> cpu);

  [[nodiscard]] ibv_cq* get() const { return queue_.get(); }

  /// A link reserves an entry for every request that it can post, because an error completes them
  /// all, signalled or not. So the queue cannot overflow.
  [[nodiscard]] bool reserve(std::uint32_t entries);
  void unreserve(std::uint32_t entries) { reserved_ -= entries; }
  [[nodiscard]] bool in_use() const { return reserved_ > 0; }

  /// Calls `handle` with each ibv_wc of one batch. Returns whether there were any.
  template <typename Handle>
  bool poll(Handle handle) {
    if (held_ == 0) fetch();
    const std::size_t count = held_;
    for (const ibv_wc& completion : std::span(batch_.data(), count)) handle(completion);
    held_ = 0;
    handled_ = fetched_;
    if (count < kBatch) emptied_ = fetched_;
    return count > 0;
  }

  /// Returns true if the channel will report the next completion, false if one is there already.
  bool arm();
  /// Call it when the channel has reported this queue.
  void on_channel_event() { armed_ = false; }

  [[nodiscard]] Position position() const { return Position{fetched_}; }
  /// Whether poll() has handled all those completions, even if the queue was never empty.
  [[nodiscard]] bool has_passed(Position position) const;

  bool broken = false;  ///< The device has reported an error on the queue.

 private:
  static constexpr std::size_t kBatch = 32;

  void fetch();

  Owned<ibv_cq> queue_;
  std::uint32_t reservable_ = 0;
  std::uint32_t reserved_ = 0;
  bool armed_ = false;
  // These three count batches.
  std::uint64_t fetched_ = 0;
  std::uint64_t handled_ = 0;
  std::uint64_t emptied_ = 0;
  std::size_t held_ = 0;
  std::array<ibv_wc, kBatch> batch_{};
};

}  // namespace farblock::net::rdma
