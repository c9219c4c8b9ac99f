#include "export/write_gate.h"

#include <algorithm>

#include "export/queue_gate.h"
#include "os/error.h"

namespace farblock::exports {
namespace {

// All changes wait while the workers are called. That takes microseconds, unless one is blocked.
constexpr Duration kLongestPause = std::chrono::milliseconds(30);

}  // namespace

Result<> WriteGate::add(std::shared_ptr<ChangeGuard> guard, const std::stop_token& stop,
                        Duration timeout) {
  const ChangeGuard& added = *guard;
  std::unique_lock lock(mutex_);
  Moment& moment = moments_.emplace_back(Moment{.guard = std::move(guard)});
  guarded_ = true;
  Result<> fixed = await_moment(lock, moment, stop, timeout);
  lock.unlock();
  fixed ? wake() : remove(added);
  return fixed;
}

Result<> WriteGate::await_moment(std::unique_lock<std::mutex>& lock, Moment& moment,
                                 const std::stop_token& stop, Duration timeout) {
  const TimePoint deadline = after(os::now(), timeout);
  const auto all_heard = [&] { return moment.unheard.empty(); };
  bool heard = false;
  do {
    call_queues(moment);
    heard = changed_.wait_until(lock, stop, os::now() + kLongestPause, all_heard);
    if (heard) break;
    moment.postponed = true;
    wake();
  } while (changed_.wait_until(lock, stop, deadline, all_heard) && os::now() < deadline &&
           !stop.stop_requested());
  if (heard && changed_.wait_until(lock, stop, deadline, [&] { return moment.unfinished.empty(); }))
    return {};
  if (stop.stop_requested()) return fail(Errc::kCancelled, "the snapshot was cancelled");
  return fail(Errc::kTimedOut,
              "writes that began before the snapshot have not ended within {:g} s; see `farblock "
              "status` for a stalled volume, and try again",
              in_seconds(timeout));
}

void WriteGate::call_queues(Moment& moment) {
  const std::lock_guard lock(queues_mutex_);
  moment.postponed = false;
  moment.unfinished.clear();
  moment.unheard = queues_;
  for (QueueGate* queue : queues_) queue->ask_for_report();
}

void WriteGate::remove(const ChangeGuard& guard) {
  std::list<Moment> removed;  // The guard's destructor must not run under the lock.
  {
    const std::lock_guard lock(mutex_);
    const auto found = std::ranges::find_if(
        moments_, [&](const Moment& each) { return each.guard.get() == &guard; });
    if (found != moments_.end()) removed.splice(removed.end(), moments_, found);
    guarded_ = !moments_.empty();
  }
  wake();
}

void WriteGate::wake() {
  const std::lock_guard lock(queues_mutex_);
  for (QueueGate* queue : queues_) queue->wake();
}

void WriteGate::tell_progress() {
  const std::lock_guard lock(queues_mutex_);
  for (QueueGate* queue : queues_) queue->tell_progress();
}

void WriteGate::join(QueueGate& queue) {
  const std::lock_guard lock(queues_mutex_);
  queues_.push_back(&queue);
}

void WriteGate::leave(QueueGate& queue) {
  {
    const std::lock_guard lock(queues_mutex_);
    std::erase(queues_, &queue);
  }
  report(queue, {});
}

void WriteGate::report(QueueGate& queue, const std::vector<const volume::Request*>& in_flight) {
  const std::lock_guard lock(mutex_);
  for (Moment& moment : moments_) {
    if (std::erase(moment.unheard, &queue) == 0) continue;
    const std::uint64_t unit = moment.guard->unit_bytes();
    for (const volume::Request* change : in_flight) {
      const std::uint64_t end_bytes = change->offset_bytes + change->length_bytes;
      moment.unfinished[change] = {change->offset_bytes / unit * unit,
                                   (end_bytes + unit - 1) / unit * unit};
    }
    if (!moment.unheard.empty()) continue;
    changed_.notify_all();
    wake();
  }
}

bool WriteGate::admits(const volume::Request& change) {
  const auto overlaps = [&](const auto& earlier) {
    return change.offset_bytes < earlier.second.end_bytes &&
           earlier.second.begin_bytes < change.offset_bytes + change.length_bytes;
  };
  const std::lock_guard lock(mutex_);
  bool admitted = true;
  // Every guard is asked, so that they all save the range at the same time.
  for (const Moment& moment : moments_) {
    if (moment.postponed) continue;
    admitted &= moment.unheard.empty() && std::ranges::none_of(moment.unfinished, overlaps) &&
                moment.guard->admits(change.offset_bytes, change.length_bytes);
  }
  return admitted;
}

void WriteGate::end_change(const volume::Request& change) {
  const std::lock_guard lock(mutex_);
  for (Moment& moment : moments_) {
    if (moment.unfinished.erase(&change) == 0) continue;
    if (moment.unfinished.empty()) changed_.notify_all();
    wake();
  }
}

}  // namespace farblock::exports
