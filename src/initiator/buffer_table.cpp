#include "initiator/buffer_table.h"

#include <algorithm>
#include <iterator>

#include "initiator/backend.h"
#include "os/error.h"

namespace farblock::initiator {

void RequestBuffers::set_list(std::span<const Segment> segments) {
  const Memory** entry = list_;
  for (const Segment& segment : segments) {
    std::atomic_ref(*entry++).store(segment.memory, std::memory_order_release);
  }
  count_.store(segments.size(), std::memory_order_release);
}

// This may see a mix of several requests. That is safe: no new one may use a buffer being released.
bool RequestBuffers::contains(const Memory& memory) const {
  const std::size_t count = count_.load(std::memory_order_acquire);
  if (count == 1) return only_.load() == &memory;
  return std::any_of(list_, list_ + count, [&](const Memory*& entry) {
    return std::atomic_ref(entry).load() == &memory;
  });
}

QueueBuffers::QueueBuffers(std::size_t depth, std::size_t max_segments)
    : requests_(depth), lists_(new const Memory*[depth * max_segments]) {
  for (std::size_t slot = 0; slot < depth; ++slot) {
    requests_[slot].list_ = &lists_[slot * max_segments];
  }
}

bool QueueBuffers::contains(const Memory& memory) const {
  return std::ranges::any_of(
      requests_, [&](const RequestBuffers& request) { return request.contains(memory); });
}

BufferTable::BufferTable() {
  for (std::size_t index = 0; index < kSize; ++index) {
    ids_[index].store(free_mark(index), std::memory_order_relaxed);
  }
}

Result<std::uint64_t> BufferTable::add() {
  static std::atomic<std::uint64_t> buffers_so_far{0};
  const std::lock_guard lock(mutex_);
  for (std::size_t index = 0; index < kSize; ++index) {
    if (ids_[index] != free_mark(index)) continue;
    const std::uint64_t id = ++buffers_so_far * kSize + index;
    ids_[index] = id;
    return id;
  }
  return fail(Errc::kNoResources, "this disk allows {} buffers; use fewer and larger ones", kSize);
}

void BufferTable::remove(std::uint64_t id) {
  const std::lock_guard lock(mutex_);
  if (has(id)) ids_[id % kSize] = free_mark(id % kSize);
}

void BufferTable::add_queue(const QueueBuffers& queue) {
  const std::lock_guard lock(mutex_);
  queues_.push_back(&queue);
}

void BufferTable::remove_queue(const QueueBuffers& queue) {
  const std::lock_guard lock(mutex_);
  std::erase(queues_, &queue);
}

bool BufferTable::any_queue_uses(const Memory& memory) const {
  return std::ranges::any_of(queues_,
                             [&](const QueueBuffers* queue) { return queue->contains(memory); });
}

bool BufferTable::is_in_use(const Memory& memory) const {
  const std::lock_guard lock(mutex_);
  return any_queue_uses(memory);
}

void BufferTable::defer_release(std::shared_ptr<Memory> memory) {
  const std::lock_guard lock(mutex_);
  deferred_.push_back(std::move(memory));
}

void BufferTable::release_unused() {
  std::unique_lock lock(mutex_);
  const auto first_unused =
      std::partition(deferred_.begin(), deferred_.end(),
                     [this](const auto& memory) { return any_queue_uses(*memory); });
  const std::vector<std::shared_ptr<Memory>> unused(std::make_move_iterator(first_unused),
                                                    std::make_move_iterator(deferred_.end()));
  deferred_.erase(first_unused, deferred_.end());
  lock.unlock();
  // If that times out, the fabric keeps the mapping for as long as a target can touch it.
  for (const auto& memory : unused) static_cast<void>(memory->release());
}

}  // namespace farblock::initiator
