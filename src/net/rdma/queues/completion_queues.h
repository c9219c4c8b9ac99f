// The completion queues of one worker on one device, and the channel that wakes it for them.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "net/rdma/queues/completion_queue.h"

namespace farblock::net::rdma {

/// Thread: its worker's.
class CompletionQueues {
 public:
  /// `cpu` is the worker's core, if it is pinned.
  CompletionQueues(const Device& device, std::optional<unsigned> cpu)
      : device_(device), cpu_(cpu) {}
  Result<> open();

  [[nodiscard]] std::span<const std::unique_ptr<CompletionQueue>> all() const { return queues_; }
  /// Reserves `entries` in one queue. If it has to add one, that has `headroom` entries besides.
  Result<CompletionQueue*> reserve(std::uint32_t entries, std::uint32_t headroom);

  /// Returns true if the next completion will make fd() readable, false if one is there already.
  bool arm();
  [[nodiscard]] int fd() const { return channel_->fd; }
  /// Call it when fd() is readable. Returns false once the device has gone.
  bool take_event();

 private:
  const Device& device_;
  std::optional<unsigned> cpu_;
  Owned<ibv_comp_channel> channel_;
  std::vector<std::unique_ptr<CompletionQueue>> queues_;
};

}  // namespace farblock::net::rdma
