#include "export/stall/volume_watch.h"

#include <algorithm>

#include "os/error.h"
#include "os/thread/thread.h"

namespace farblock::exports {
namespace {

// A worker is pinged only while it has a request as old as this.
constexpr Duration kPingAfter = std::chrono::seconds(1);

// How long the queue's worker has not run, or zero.
Duration time_blocked(VolumeWatch::Queue& queue, Duration oldest, TimePoint now) {
  if (oldest < kPingAfter) return {};
  if (queue.ping_pending && *queue.ping_pending) return now - queue.pinged_at;
  queue.ping_pending = std::make_shared<std::atomic<bool>>(true);
  queue.pinged_at = now;
  queue.mailbox->post([pending = queue.ping_pending] { *pending = false; });
  return {};
}

std::string describe_stuck(const RequestTrace& trace, const volume::Volume& storage, Duration age) {
  const block::Op operation = trace.operation;
  const std::string range = operation == block::Op::kFlush
                                ? ""
                                : fmt::format(" of {} bytes at offset {}",
                                              trace.length_bytes.load(), trace.offset_bytes.load());
  const bool at_gate = trace.place == RequestTrace::Place::kWriteGate;
  return fmt::format("a {}{} has waited {:.0f} s for {}{}", block::name_of(operation), range,
                     in_seconds(age), at_gate ? "a snapshot to save the old data of " : "",
                     printable(storage.storage_name(), 1024));
}

}  // namespace

void VolumeWatch::add(Queue& queue) {
  const std::lock_guard lock(mutex_);
  queues_.push_back(&queue);
}

void VolumeWatch::remove(Queue& queue) {
  const std::lock_guard lock(mutex_);
  std::erase(queues_, &queue);
}

std::shared_ptr<const VolumeWatch::Job> VolumeWatch::add(Job job) {
  auto added = std::make_shared<const Job>(std::move(job));
  const std::lock_guard lock(mutex_);
  jobs_.push_back(added);
  return added;
}

VolumeWatch::Findings VolumeWatch::look(TimePoint now) {
  Findings found;
  std::erase_if(jobs_, [](const auto& job) { return job.expired(); });
  if (const auto oldest = jobs_.empty() ? nullptr : jobs_.front().lock()) {
    found.stuck_for = now - oldest->began;
    if (found.stuck_for >= kStallAfter / 2) {
      found.cause = fmt::format("{} has waited {:.0f} s for {}", oldest->what,
                                in_seconds(found.stuck_for), printable(oldest->storage, 1024));
    }
  }
  for (Queue* queue : queues_) {
    Duration oldest{};
    Duration slowest{};
    const RequestTrace* slow = nullptr;
    for (const RequestTrace* trace : queue->traces) {
      const std::optional<Duration> age = trace->in_flight.observe(now);
      if (!age) continue;
      ++found.in_flight;
      oldest = std::max(oldest, *age);
      const Duration in_place = trace->in_place.observe(now).value_or(Duration::zero());
      if (in_place <= slowest) continue;
      slowest = in_place;
      slow = trace;
    }
    found.oldest = std::max(found.oldest, oldest);
    const Duration blocked = time_blocked(*queue, oldest, now);
    const Duration stuck_for = std::max(slowest, blocked);
    if (stuck_for <= found.stuck_for) continue;
    found.stuck_for = stuck_for;
    if (stuck_for < kStallAfter / 2) continue;
    found.cause = slow != nullptr ? describe_stuck(*slow, *queue->storage, slowest)
                                  : fmt::format("requests for {} have waited {:.0f} s",
                                                printable(queue->storage->storage_name(), 1024),
                                                in_seconds(oldest));
    if (blocked < kPingAfter) continue;
    found.cause +=
        fmt::format(", and worker {} is blocked, by this storage or another", queue->worker_index);
  }
  return found;
}

void VolumeWatch::describe(VolumeStatus& status, TimePoint now) {
  const std::lock_guard lock(mutex_);
  Findings found = look(now);
  status.in_flight = found.in_flight;
  status.oldest_request = found.oldest;
  if (!stalled_ || found.cause.empty() || status.state != "serving") return;
  status.state = "stalled";
  status.cause = std::move(found.cause);
}

bool VolumeWatch::check(TimePoint now, const LogCallback& sink) {
  std::unique_lock lock(mutex_);
  const Findings found = look(now);
  const bool was_stalled = stalled_;
  const bool stalled = was_stalled ? !found.cause.empty() : found.stuck_for >= kStallAfter;
  if (stalled && !was_stalled) stuck_since_ = now - found.stuck_for;
  const Duration length = now - stuck_since_;
  stalled_ = stalled;
  const bool has_jobs = !jobs_.empty();
  lock.unlock();
  if (stalled && !was_stalled) {
    log(sink, LogLevel::kWarning, "volume {} is stalled: {}; requests in flight: {}", name_,
        found.cause, found.in_flight);
  } else if (was_stalled && !stalled) {
    log(sink, LogLevel::kInfo, "volume {} has recovered after {:.0f} s", name_, in_seconds(length));
  }
  return found.in_flight != 0 || has_jobs;
}

}  // namespace farblock::exports
