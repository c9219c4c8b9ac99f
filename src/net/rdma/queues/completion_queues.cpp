#include "net/rdma/queues/completion_queues.h"

#include <algorithm>
#include <bit>

#include "os/error.h"

namespace farblock::net::rdma {

Result<> CompletionQueues::open() {
  channel_.reset(ibv_create_comp_channel(device_.context()));
  if (!channel_) return fail_errno("cannot create a completion channel on {}", device_.name());
  set_non_blocking(fd());
  return {};
}

Result<CompletionQueue*> CompletionQueues::reserve(std::uint32_t entries, std::uint32_t headroom) {
  for (const auto& queue : queues_) {
    if (queue->reserve(entries)) return queue.get();
  }
  // Not every device can resize a queue. So each new one is four times the last, and a worker with
  // a thousand links polls five.
  constexpr std::uint64_t kFirstQueueEntries = 2048;
  constexpr std::uint64_t kMaxQueueEntries = 256 * 1024;
  std::uint64_t wanted = kFirstQueueEntries;
  for (std::size_t count = 0; count < queues_.size(); ++count) {
    wanted = std::min(4 * wanted, kMaxQueueEntries);
  }
  // Drivers add one entry, and round up to a power of two.
  const auto capacity =
      std::min<std::uint64_t>(std::bit_ceil(wanted + headroom) - 1, device_.limits().max_cqe);
  auto added = CompletionQueue::create(device_, channel_.get(), capacity, headroom, cpu_);
  FARBLOCK_TRY(added);
  if (!(*added)->reserve(entries)) {
    return fail(Errc::kNoResources, "the completion queues of {} are too small", device_.name());
  }
  return queues_.emplace_back(std::move(*added)).get();
}

bool CompletionQueues::arm() {
  return std::ranges::all_of(queues_,
                             [](const auto& queue) { return !queue->in_use() || queue->arm(); });
}

bool CompletionQueues::take_event() {
  ibv_cq* queue = nullptr;
  void* owner = nullptr;
  // One at a time: the descriptor stays readable if there are more.
  if (ibv_get_cq_event(channel_.get(), &queue, &owner) != 0)
    return errno == EAGAIN || errno == EINTR;
  ibv_ack_cq_events(queue, 1);
  static_cast<CompletionQueue*>(owner)->on_channel_event();
  return true;
}

}  // namespace farblock::net::rdma
