#include "shared_queue.h"

#include <poll.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <utility>

#include "os/error.h"
#include "os/thread/waiter.h"

namespace farblock::nbd {
namespace {

// A near target answers within a few turns of the scheduler, which cost less than a sleep.
constexpr int kYieldsBeforeWaiting = 4;
// At most this much processor time goes into one request, in nbdkit, its client and the target.
constexpr Duration kRequestTakes = std::chrono::microseconds(50);

}  // namespace

Result<std::unique_ptr<SharedQueue>> SharedQueue::open(Disk& disk) {
  const DiskInfo info = disk.info();
  auto buffer = disk.allocate(std::size_t{kSlots} * kSlotBytes);
  FARBLOCK_TRY(buffer);
  auto queue = disk.open_queue(std::min(kSlots, info.max_depth));
  FARBLOCK_TRY(queue);
  auto alarm = os::EventFd::create();
  FARBLOCK_TRY(alarm);
  return std::unique_ptr<SharedQueue>(
      new SharedQueue(std::move(*buffer), std::move(*queue), std::move(*alarm), info));
}

SharedQueue::SharedQueue(Buffer buffer, Queue queue, os::EventFd alarm, const DiskInfo& info)
    : buffer_(std::move(buffer)),
      queue_(std::move(queue)),
      alarm_(std::move(alarm)),
      max_request_bytes_(std::min(kSlotBytes, info.max_request_bytes)),
      depth_(std::min(kSlots, info.max_depth)) {
  for (std::size_t slot = depth_; slot > 0; --slot) free_slots_.push_back(slot - 1);
}

Errc SharedQueue::read(std::uint64_t offset_bytes, std::span<std::byte> data) {
  Lock lock(mutex_);
  const std::size_t slot = take_slot(lock);
  Errc status = queue_.read(offset_bytes, buffer_.segment(slot * kSlotBytes, data.size()), slot);
  if (status == Errc::kOk) status = await(lock, slot);
  if (status == Errc::kOk) {
    lock.unlock();
    std::memcpy(data.data(), memory_of(slot), data.size());
    lock.lock();
  }
  free_slot(slot);
  return status;
}

Errc SharedQueue::write(std::uint64_t offset_bytes, std::span<const std::byte> data,
                        IoOptions options) {
  Lock lock(mutex_);
  const std::size_t slot = take_slot(lock);
  lock.unlock();
  std::memcpy(memory_of(slot), data.data(), data.size());
  lock.lock();
  Errc status =
      queue_.write(offset_bytes, buffer_.segment(slot * kSlotBytes, data.size()), slot, options);
  if (status == Errc::kOk) status = await(lock, slot);
  free_slot(slot);
  return status;
}

std::size_t SharedQueue::take_slot(Lock& lock) {
  slot_freed_.wait(lock, [&] { return !free_slots_.empty(); });
  const std::size_t slot = free_slots_.back();
  free_slots_.pop_back();
  return slot;
}

void SharedQueue::free_slot(std::size_t slot) {
  free_slots_.push_back(slot);
  slot_freed_.notify_one();
}

Errc SharedQueue::await(Lock& lock, std::size_t slot) {
  Slot& own = slots_[slot];
  own.pending = true;
  collect();
  // A request that is alone has nobody to yield to, and its thread becomes the poller at once.
  const bool alone = free_slots_.size() + 1 == depth_;
  for (int yields = 0; !alone && yields < kYieldsBeforeWaiting && own.pending; ++yields) {
    if (!yield(lock)) break;
    if (own.pending) collect();
  }
  own.changed.wait(lock, [&] { return !own.pending || !has_poller_; });
  if (own.pending) poll_until_done(lock, own);
  if (!has_poller_) {
    auto* const next = std::ranges::find_if(slots_, &Slot::pending);
    if (next != slots_.end()) next->changed.notify_one();
  }
  return own.status;
}

// Returns false, and does not yield, while the cores are contended. A yield takes long when
// nbdkit's other threads get the core too, so the time that their requests explain is not a loss.
bool SharedQueue::yield(Lock& lock) {
  const TimePoint start = os::now();
  if (contention_.is_contended(start)) return false;
  const std::int64_t completed_before = completed_;
  lock.unlock();
  sched_yield();
  lock.lock();
  const TimePoint end = os::now();
  const Duration lost = end - start - (completed_ - completed_before) * kRequestTakes;
  if (lost >= os::ContentionDetector::kMinPause) contention_.on_preempted(end, lost);
  return true;
}

void SharedQueue::poll_until_done(Lock& lock, const Slot& own) {
  has_poller_ = true;
  os::Waiter& waiter = os::Waiter::of_this_thread();
  const auto progressed = [&] { return !own.pending || collect(); };
  while (own.pending) {
    if (progressed()) continue;
    waiter.begin(os::Awaited::kAnswer);
    do {
      lock.unlock();
      const bool polls = waiter.keep_polling();
      lock.lock();
      if (!polls && own.pending) sleep_on_queue(lock);
    } while (!progressed());
    waiter.end();
  }
  has_poller_ = false;
}

bool SharedQueue::collect() {
  // Polling ends the state in which the queue would wake the poller.
  if (std::exchange(poller_sleeps_, false)) alarm_.signal();
  std::array<IoCompletion, kSlots> completions;
  const std::size_t count = queue_.poll(completions);
  for (const IoCompletion& completion : std::span(completions).first(count)) {
    Slot& slot = slots_[completion.tag];
    slot.pending = false;
    slot.status = completion.status;
    slot.changed.notify_one();
  }
  completed_ += static_cast<std::int64_t>(count);
  return count != 0;
}

void SharedQueue::sleep_on_queue(Lock& lock) {
  if (!queue_.arm()) return;
  std::array<pollfd, 2> watched = {{{queue_.fd(), POLLIN, 0}, {alarm_.fd(), POLLIN, 0}}};
  poller_sleeps_ = true;
  lock.unlock();
  poll(watched.data(), watched.size(), -1);
  if (watched[1].revents != 0) alarm_.clear();
  lock.lock();
  poller_sleeps_ = false;
}

}  // namespace farblock::nbd
