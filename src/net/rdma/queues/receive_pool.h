// Receive buffers: those of one queue pair, or those of a shared receive queue.
#pragma once

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "net/rdma/device/memory.h"
#include "net/rdma/queues/completion_queue.h"

namespace farblock::net::rdma {

/// Thread: its worker's. It must outlive the queue that its buffers are posted to.
class ReceivePool {
 public:
  /// Its completions carry `tag`, with the buffer's number.
  ReceivePool(const ProtectionDomain& pd, WorkTag tag, std::uint32_t capacity,
              std::uint32_t buffer_bytes)
      : pd_(pd), tag_(tag), buffer_bytes_(buffer_bytes) {
    buffers_.reserve(capacity);
  }

  /// Adds buffers, which count as released.
  Result<> grow(std::uint32_t count);
  [[nodiscard]] std::uint32_t size() const { return static_cast<std::uint32_t>(buffers_.size()); }

  [[nodiscard]] const std::byte* data(std::uint32_t number) const {
    return reinterpret_cast<const std::byte*>(buffers_[number].range.addr);
  }
  void release(std::uint32_t number) {
    ibv_recv_wr& request = buffers_[number].request;
    request.next = std::exchange(released_, &request);
  }

  /// Posts the released buffers to the pair or its shared queue in one call. Returns errno, or 0.
  int post(ibv_qp* pair);
  int post(ibv_srq* queue);
  /// Frees all buffers. None may be posted.
  void clear();

 private:
  struct Buffer {
    ibv_recv_wr request;
    ibv_sge range;
  };

  const ProtectionDomain& pd_;
  WorkTag tag_;
  std::uint32_t buffer_bytes_;
  std::vector<PinnedBuffer> blocks_;
  std::vector<Buffer> buffers_;  // They never move.
  ibv_recv_wr* released_ = nullptr;
};

/// A derived class decides how many buffers it has. Thread: its worker's.
class SharedReceiveQueue {
 public:
  /// How many buffers the device lets it have, up to `wanted`. It is 0 if it has no such queues.
  static std::uint32_t capacity_on(const Device& device, std::uint32_t wanted);

  /// Null while it is not open.
  [[nodiscard]] ibv_srq* get() const { return queue_.get(); }
  [[nodiscard]] std::uint32_t capacity() const { return capacity_; }

  ReceivePool pool;
  bool broken = false;  ///< The device has reported an error on the queue.

 protected:
  SharedReceiveQueue(const ProtectionDomain& pd, std::uint32_t capacity, std::uint32_t buffer_bytes)
      : pool(pd, {WorkTag::Kind::kSharedReceive}, capacity, buffer_bytes),
        pd_(pd),
        capacity_(capacity) {}

  Result<> open();
  /// Frees the queue and its buffers. No queue pair may use it, or have a completion left.
  void close();

 private:
  const ProtectionDomain& pd_;
  std::uint32_t capacity_;
  Owned<ibv_srq> queue_;
};

}  // namespace farblock::net::rdma
