#include "export/snapshot/plain_copy.h"

#include "export/snapshot/pacer.h"
#include "export/snapshot/saving_guard.h"
#include "export/snapshot/source.h"
#include "export/snapshot/zeros.h"
#include "os/thread/thread.h"

namespace farblock::exports::snapshots {
namespace {

// One end is usually across a network.
constexpr unsigned kCopyingThreads = 4;
// Whole blocks of any destination. Skipping less would cost a round trip for little.
constexpr std::size_t kSkippedBytes = 64 * kKiB;

class PlainCopier {
 public:
  PlainCopier(const PlainCopy& copy, CopyFile& file, std::stop_token stop)
      : copy_(copy), stop_(std::move(stop)), file_(file) {}

  Result<> run() {
    std::vector<std::jthread> threads;
    for (unsigned i = 1; i < kCopyingThreads; ++i) {
      // Fewer threads only take longer.
      auto thread = os::start_thread("fb-snap-copy", [this] { work(); });
      if (thread) threads.push_back(std::move(*thread));
    }
    work();
    threads.clear();
    return outcome_;
  }

 private:
  void work() {
    const Result<> result = copy_steps();
    const std::lock_guard lock(mutex_);
    if (outcome_) outcome_ = result;
  }

  Result<> copy_steps() {
    auto reader = SourceReader::create(copy_.moment);
    FARBLOCK_TRY(reader);
    for (Pacer pacer = pacer_for_copying(copy_.live);; pacer.pause_if_due()) {
      const auto step = next_step();
      FARBLOCK_TRY(step);
      if (step->empty()) return {};
      const auto data = reader->read(*step);
      FARBLOCK_TRY(data);
      if (copy_.on_read) copy_.on_read(*step);
      FARBLOCK_TRY(write(*step, *data));
    }
  }

  // Returns an empty range at the end, and after another thread has failed.
  Result<Range> next_step() {
    const std::lock_guard lock(mutex_);
    while (outcome_ && !rest_.empty()) {
      if (stop_.stop_requested()) return fail(cancelled());
      const auto data = finder_.first_data(rest_);
      FARBLOCK_TRY(data);
      if (copy_.on_read) copy_.on_read({rest_.begin, data->begin});
      const Range step = data->first(kStepBytes);
      copy_.progress.done_bytes = step.begin;
      rest_.begin = step.end;
      if (step.empty()) continue;
      // The steps that are still in flight are left to the owner's sync.
      if (file_.fd() >= 0) FARBLOCK_TRY(behind_.pass(oldest_step(step)));
      return step;
    }
    return Range{};
  }

  Range oldest_step(Range newest) {
    recent_.push_back(newest);
    if (recent_.size() <= 2 * kCopyingThreads) return {};
    const Range oldest = recent_.front();
    recent_.pop_front();
    return oldest;
  }

  Result<> write(Range step, Bytes data) {
    if (file_.fd() >= 0) {
      if (!is_all_zeros(data)) FARBLOCK_TRY(file_.check_room(data.size()));
      return file_.write(step.begin, data);
    }
    return for_each_data_run(data, kSkippedBytes, [&](std::size_t at, Bytes run) {
      return copy_.destination.write(step.begin + at, run);
    });
  }

  const PlainCopy& copy_;
  const std::stop_token stop_;
  CopyFile& file_;

  std::mutex mutex_;
  Result<> outcome_;
  Range rest_{0, copy_.size_bytes};
  DataFinder finder_{copy_.moment, kStepBytes};
  WriteBehind behind_{file_.fd()};
  std::deque<Range> recent_;
};

}  // namespace

Result<> run(const PlainCopy& copy, CopyFile& file, const std::stop_token& stop) {
  return PlainCopier(copy, file, stop).run();
}

}  // namespace farblock::exports::snapshots
