// Receive buffers: those of one queue pair, or those of a shared receive queue.
#pragma once

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "fabric/providers/verbs/device/memory.h"
#include "fabric/providers/verbs/queues/completion_queue.h"
#include "fabric/providers/verbs/queues/credits.h"
#include "fabric/providers/verbs/wire.h"

namespace farblock::fabric::verbs {

/// Thread: its worker's. It must outlive the queue that its buffers are posted to.
class ReceivePool {
 public:
  /// Its completions carry `tag`, with the buffer's number.
  ReceivePool(const ProtectionDomain& pd, WorkTag tag, std::uint32_t capacity)
      : pd_(pd), tag_(tag) {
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

 private:
  struct Buffer {
    ibv_recv_wr request;
    ibv_sge range;
  };

  const ProtectionDomain& pd_;
  WorkTag tag_;
  std::vector<PinnedBuffer> blocks_;
  std::vector<Buffer> buffers_;  // They never move.
  ibv_recv_wr* released_ = nullptr;
};

/// Holds a buffer for every credit that any of its links has given out. Thread: its worker's.
class SharedReceiveQueue {
 public:
  /// Returns null if the device has no such queues, or only ones that are too small.
  static Result<std::unique_ptr<SharedReceiveQueue>> create(const ProtectionDomain& pd);
  SharedReceiveQueue(const ProtectionDomain& pd, std::uint32_t capacity);

  [[nodiscard]] ibv_srq* get() const { return queue_.get(); }
  [[nodiscard]] std::uint32_t capacity() const { return capacity_; }
  [[nodiscard]] bool has_room() const { return buffers_for(credit_pool.links() + 1) <= capacity_; }
  /// Adds a link. It reuses the buffers of links that have left before it allocates more.
  Result<> join();

  ReceivePool pool;
  SrqCreditPool credit_pool;
  bool broken = false;  ///< The device has reported an error on the queue.

 private:
  static std::uint32_t buffers_for(std::uint32_t links);

  std::uint32_t capacity_;
  Owned<ibv_srq> queue_;
};

}  // namespace farblock::fabric::verbs
