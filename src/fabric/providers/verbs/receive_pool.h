// Receive buffers: those of one queue pair, or those of a shared receive queue.
#pragma once

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "fabric/providers/verbs/completion_queue.h"
#include "fabric/providers/verbs/credits.h"
#include "fabric/providers/verbs/memory.h"
#include "fabric/providers/verbs/wire.h"

namespace farblock::fabric::verbs {

/// Thread: its worker's. It must outlive the queue that its buffers are posted to.
class ReceivePool {
 public:
  /// Its completions carry `tag`, with the buffer's number.
  ReceivePool(const Adapter& adapter, WorkTag tag, std::uint32_t capacity)
      : adapter_(adapter), tag_(tag) {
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

  /// Posts the released buffers, in one call, to the pair or its shared queue; an errno value.
  int post(ibv_qp* pair);

 private:
  struct Buffer {
    ibv_recv_wr request;
    ibv_sge range;
  };

  const Adapter& adapter_;
  WorkTag tag_;
  std::vector<PinnedBuffer> blocks_;
  std::vector<Buffer> buffers_;  // They never move.
  ibv_recv_wr* released_ = nullptr;
};

/// A shared receive queue. It holds a buffer for every credit that any of its links has given out.
class SharedReceives {
 public:
  /// Null if the device has none worth using.
  static Result<std::unique_ptr<SharedReceives>> create(const Adapter& adapter);
  SharedReceives(const Adapter& adapter, std::uint32_t capacity);

  [[nodiscard]] ibv_srq* get() const { return queue_.get(); }
  [[nodiscard]] std::uint32_t capacity() const { return capacity_; }
  [[nodiscard]] bool has_room() const { return buffers_for(lender.links() + 1) <= capacity_; }
  /// Adds the buffers of one more link, if those of links that have left are not there.
  Result<> join();

  ReceivePool pool;
  Lender lender;
  /// The device has given up on it.
  bool broken = false;

 private:
  static std::uint32_t buffers_for(std::uint32_t links);

  std::uint32_t capacity_;
  Owned<ibv_srq> queue_;
};

}  // namespace farblock::fabric::verbs
