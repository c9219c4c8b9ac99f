#include "tools/bench/bench_queue.h"

#include <sched.h>
#include <sys/prctl.h>

#include <algorithm>
#include <numeric>
#include <thread>

#include "os/error.h"
#include "os/fd.h"
#include "os/random.h"
#include "tools/random.h"

namespace farblock::tools {
namespace {

// The longest that a run goes without checking whether it has been interrupted.
constexpr Duration kMaxWait = std::chrono::milliseconds(100);

class QueueRunner {
 public:
  QueueRunner(BenchQueue& bench_queue, const QueueJob& job)
      : job_(job),
        queue_(bench_queue.queue),
        buffer_(bench_queue.buffer),
        // Verified requests never overlap, so a small range has room for fewer.
        slots_(job.verifier ? std::min<std::uint64_t>(bench_queue.depth, job.units)
                            : bench_queue.depth),
        free_(slots_.size()),
        completions_(slots_.size()),
        write_data_bytes_(std::uint64_t{bench_queue.depth} * job.unit_bytes) {
    std::iota(free_.rbegin(), free_.rend(), 0);
    if (job.verifier == nullptr) return;
    busy_.resize(job.units);
    outcome_.written.resize(job.units);
  }

  QueueOutcome run() {
    if (is_paced()) prctl(PR_SET_TIMERSLACK, 1UL);  // Or each sleep may end 50 µs late.
    now_ = outcome_.start = os::now();
    const TimePoint deadline = after(now_, job_.duration);
    while (true) {
      if (now_ >= deadline || must_stop()) left_ = 0;
      while (start_batch()) continue;
      if (is_idle() && left_ == 0) break;
      const bool awaits_turn = is_paced() && left_ != 0 && !free_.empty();
      const std::size_t count =
          wait(awaits_turn ? std::min(std::min(due(), deadline) - os::now(), kMaxWait) : kMaxWait);
      const bool was_full = free_.empty();
      now_ = os::now();
      if (was_full) full_until_ = now_;
      for (const IoCompletion& completion : std::span(completions_).first(count)) {
        complete(static_cast<std::uint32_t>(completion.tag), completion.status);
      }
    }
    outcome_.end = now_;
    outcome_.counts.cpu = sched_getcpu();
    return std::move(outcome_);
  }

 private:
  struct Slot {
    TimePoint start;
    std::uint64_t unit;  // Within the range.
    std::uint64_t offset_bytes;
    Segment segment;
    bool writing;
  };

  [[nodiscard]] bool must_stop() const {
    return job_.failed->load(std::memory_order_relaxed) ||
           (job_.interrupted != nullptr && job_.interrupted->load(std::memory_order_relaxed));
  }

  [[nodiscard]] bool is_idle() const { return free_.size() == slots_.size(); }
  [[nodiscard]] bool is_paced() const { return job_.interval.count() != 0; }

  /// When the next request of a paced run is to start.
  [[nodiscard]] TimePoint due() const {
    return outcome_.start + std::chrono::round<Duration>(job_.first_due + job_.interval * started_);
  }

  /// Returns false if there is no room for a whole batch, or if nothing is left to do.
  bool start_batch() {
    const std::size_t whole =
        job_.batch_size == 0 ? free_.size() : std::min<std::size_t>(job_.batch_size, slots_.size());
    const std::size_t wanted = std::min<std::uint64_t>(whole, left_);
    if (wanted == 0 || wanted > free_.size()) return false;
    std::size_t started = 0;
    while (started < wanted && start_one()) ++started;
    if (started == 0) return false;
    queue_.submit();
    ++outcome_.counts.submits;
    return true;
  }

  bool start_one() {
    if (is_paced() && due() > now_) return false;
    const std::uint32_t index = free_.back();
    Slot& slot = slots_[index];
    if (!prepare(slot, index)) return false;
    const Errc status = slot.writing ? queue_.write(slot.offset_bytes, slot.segment, index)
                                     : queue_.read(slot.offset_bytes, slot.segment, index);
    if (status != Errc::kOk) {
      note_failure(slot, status);
      return false;
    }
    // The time for which a full queue has held a request back is part of its latency.
    slot.start = is_paced() && due() < full_until_ ? due() : now_;
    ++started_;
    free_.pop_back();
    --left_;
    return true;
  }

  /// Returns false if the next unit in order is still in flight.
  bool prepare(Slot& slot, std::uint32_t index) {
    if (!pick_unit(slot.unit)) return false;
    slot.writing = job_.pattern == Pattern::kRandomReadWrite ? (random_.next() & 1) != 0
                                                             : writes(job_.pattern);
    slot.offset_bytes = (job_.first_unit + slot.unit) * job_.unit_bytes;
    slot.segment = buffer_.segment(
        std::uint64_t{index} * job_.unit_bytes + (slot.writing ? write_data_bytes_ : 0),
        std::min<std::uint64_t>(job_.unit_bytes, job_.end_bytes - slot.offset_bytes));
    if (job_.verifier == nullptr) return true;

    busy_[slot.unit] = true;
    const std::span<std::byte> data = data_of(slot);
    if (slot.writing) {
      job_.verifier->fill(slot.offset_bytes, data);
    } else {
      // Otherwise a read that moves no data could pass the check with the buffer's old content.
      std::memset(data.data(), static_cast<int>(left_ % 255 + 1), data.size());
    }
    return true;
  }

  bool pick_unit(std::uint64_t& unit) {
    const auto next = [&](std::uint64_t one) { return one + 1 == job_.units ? 0 : one + 1; };
    if (is_random(job_.pattern)) {
      unit = random_.below(job_.units);
      while (!busy_.empty() && busy_[unit]) unit = next(unit);
      return true;
    }
    while (!job_.only.empty() && !job_.only[cursor_]) cursor_ = next(cursor_);
    if (!busy_.empty() && busy_[cursor_]) return false;
    unit = std::exchange(cursor_, next(cursor_));
    return true;
  }

  /// As Queue::wait(), but it counts its polls.
  std::size_t wait(Duration timeout) {
    if (is_idle()) {
      std::this_thread::sleep_for(timeout);
      return 0;
    }
    std::size_t count = 0;
    const auto poll = [&] {
      count = queue_.poll(completions_);
      waiter_.count_requests(count);
      ++(count != 0 ? outcome_.counts.polls.hits : outcome_.counts.polls.misses);
      return count != 0;
    };
    if (poll()) return count;
    waiter_.wait(os::Awaited::kAnswer, timeout, poll, [&](Duration left) {
      if (queue_.arm()) os::wait_readable(queue_.fd(), left);
    });
    return count;
  }

  void complete(std::uint32_t index, Errc status) {
    const Slot& slot = slots_[index];
    free_.push_back(index);
    if (status != Errc::kOk) return note_failure(slot, status);
    BenchCounts& counts = outcome_.counts;
    ++(slot.writing ? counts.writes : counts.reads);
    counts.bytes += slot.segment.size_bytes;
    counts.latencies.record(now_ - slot.start);
    if (job_.verifier != nullptr) verify(slot);
  }

  void verify(const Slot& slot) {
    busy_[slot.unit] = false;
    if (slot.writing) {
      outcome_.written[slot.unit] = true;
      return;
    }
    const CheckResult result = job_.verifier->check(slot.offset_bytes, data_of(slot));
    BenchFindings& findings = outcome_.findings;
    findings.checked_bytes += slot.segment.size_bytes - result.unchecked_bytes;
    findings.unchecked_bytes += result.unchecked_bytes;
    if (!result.mismatch.empty()) findings.add({.mismatches = 1, .first_problem = result.mismatch});
  }

  void note_failure(const Slot& slot, Errc status) {
    left_ = 0;
    job_.failed->store(true, std::memory_order_relaxed);
    const std::string problem =
        fmt::format("the {} at offset {} failed: {}", slot.writing ? "write" : "read",
                    slot.offset_bytes, describe(status));
    outcome_.findings.add({.failures = 1, .first_problem = problem});
  }

  [[nodiscard]] std::span<std::byte> data_of(const Slot& slot) const {
    return {buffer_.data() + slot.segment.offset_bytes, slot.segment.size_bytes};
  }

  const QueueJob& job_;
  Queue& queue_;
  const Buffer& buffer_;
  std::vector<Slot> slots_;
  std::vector<std::uint32_t> free_;
  std::vector<IoCompletion> completions_;
  std::vector<bool> busy_;  // By unit, with a verifier.
  const std::uint64_t write_data_bytes_;
  Random random_{job_.seed};
  std::uint64_t cursor_ = 0;
  std::uint64_t left_ = job_.operations;
  std::uint64_t started_ = 0;
  TimePoint now_;
  TimePoint full_until_;  // When the queue last had no room.
  os::Waiter waiter_;
  QueueOutcome outcome_;
};

}  // namespace

Result<BenchQueue> BenchQueue::open(Disk& disk, std::uint32_t depth, std::uint32_t unit_bytes,
                                    Pattern pattern) {
  const std::size_t half_bytes = std::size_t{depth} * unit_bytes;
  auto buffer = disk.allocate(2 * half_bytes);
  FARBLOCK_TRY(buffer);
  if (writes(pattern)) Random(os::random_id()).fill({buffer->data() + half_bytes, half_bytes});
  auto queue = disk.open_queue(depth);
  FARBLOCK_TRY(queue);
  return BenchQueue{std::move(*buffer), std::move(*queue), depth};
}

Errc BenchQueue::flush() {
  IoCompletion completion{0, queue.flush(0)};
  while (completion.status == Errc::kOk &&
         queue.wait({&completion, 1}, std::chrono::hours(1)) == 0) {
  }
  return completion.status;
}

QueueOutcome BenchQueue::run(const QueueJob& job) { return QueueRunner(*this, job).run(); }

}  // namespace farblock::tools
