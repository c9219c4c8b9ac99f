#include "tools/bench/bench.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

#include "os/random.h"
#include "os/text/units.h"
#include "os/thread/thread.h"
#include "tools/bench/bench_queue.h"
#include "tools/open_disk.h"
#include "tools/random.h"

namespace farblock::tools {
namespace {

Result<os::Mapping> map_content(const std::string& path) {
  const os::Fd fd(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  const off_t size = fd ? lseek(fd.get(), 0, SEEK_END) : -1;
  if (size < 0) return fail_errno("cannot read {}", path);
  if (size == 0) return fail(Errc::kInvalidArgument, "{} is empty", path);
  auto mapping = os::Mapping::of_peer(fd.get(), 0, size, os::Protection::kRead);
  if (!mapping) return fail(mapping.error(), "cannot read {}", path);
  return mapping;
}

/// The part of `total` that goes to those before `index`, when `parts` share it evenly.
std::uint64_t share_before(std::uint64_t total, std::uint64_t index, std::uint64_t parts) {
  return __uint128_t{total} * index / parts;
}

class Bench {
 public:
  explicit Bench(const BenchOptions& options) : options_(options) {
    report_.verified = options.verify || !options.content_path.empty();
    // Small enough to be typed, and to survive every reader of JSON.
    report_.seed = options.seed.value_or(static_cast<std::uint32_t>(os::random_id()));
  }

  Result<BenchReport> run() {
    for (const unsigned cpu : options_.cpus) FARBLOCK_TRY(os::check_cpu(cpu));
    if (!options_.content_path.empty()) {
      FARBLOCK_TRY(assign(content_, map_content(options_.content_path)));
    }
    DiskOptions how = options_.disk;
    how.writable = writes(options_.pattern);
    how.force = how.force && how.writable;
    auto disk = open_disk(options_.address, how, [&](Disk& opened) { return plan(opened.info()); });
    FARBLOCK_TRY(disk);
    FARBLOCK_TRY(make_verifier());
    for (std::uint32_t index = 0; index < options_.queues; ++index) {
      auto queue = BenchQueue::open(*disk, options_.depth, report_.io_size_bytes, options_.pattern);
      FARBLOCK_TRY(queue);
      queues_.push_back(std::move(*queue));
    }

    auto outcomes = run_jobs([&](std::size_t index) { return timed_job(index); });
    FARBLOCK_TRY(outcomes);
    sum_up(*outcomes);
    if (verifier_ && how.writable && !failed_) FARBLOCK_TRY(read_back(*outcomes));
    return std::move(report_);
  }

 private:
  Result<> plan(const DiskInfo& info) {
    report_.transport = info.transport;
    FARBLOCK_TRY(plan_io_size(info));
    FARBLOCK_TRY(plan_range(info));
    if (options_.depth > info.max_depth) {
      return fail(Errc::kInvalidArgument, "{} allows a depth of at most {}, not {}",
                  options_.address, info.max_depth, options_.depth);
    }
    if (options_.queues > info.max_queues) {
      return fail(Errc::kInvalidArgument, "{} allows at most {} queues, not {}", options_.address,
                  info.max_queues, options_.queues);
    }
    const char* reason = reason_to_keep_data(info);
    if (!writes(options_.pattern) || options_.overwrite || reason == nullptr) return {};
    return fail(Errc::kAccessDenied,
                "this would destroy the data on {}, which {}; add --overwrite to allow that",
                options_.address, reason);
  }

  /// Returns null for an unshared RAM volume, whose claim protects it while it has another writer.
  [[nodiscard]] const char* reason_to_keep_data(const DiskInfo& info) const {
    if (!info.in_ram) return "is not known to be a ram volume";
    if (info.shared) return "is shared, so other clients may be using it";
    return options_.disk.force ? "--force would take from its writer" : nullptr;
  }

  Result<> plan_io_size(const DiskInfo& info) {
    const std::uint64_t block = info.block_size_bytes;
    const std::uint64_t size = options_.blocks_per_io
                                   ? *options_.blocks_per_io * block
                                   : options_.io_size_bytes.value_or(round_up(4 * kKiB, block));
    const std::uint64_t max_bytes =
        std::min<std::uint64_t>(info.max_request_bytes, info.size_bytes);
    if (size % block != 0 || size > max_bytes) {
      return fail(Errc::kInvalidArgument,
                  "{} takes requests of whole {}-byte blocks up to {} bytes, not of {} bytes",
                  options_.address, block, max_bytes, size);
    }
    report_.io_size_bytes = size;
    return {};
  }

  Result<> plan_range(const DiskInfo& info) {
    if (content_.size() > info.size_bytes) {
      return fail(Errc::kOutOfRange, "{} ({} bytes) is larger than {} ({} bytes)",
                  options_.content_path, content_.size(), options_.address, info.size_bytes);
    }
    const std::uint32_t unit = report_.io_size_bytes;
    // Only a verifying run uses the volume's tail, which is too short for a whole request.
    end_bytes_ = round_down(info.size_bytes, report_.verified ? info.block_size_bytes : unit);
    if (content_.size() > 0) end_bytes_ = round_up(content_.size(), info.block_size_bytes);
    units_ = round_up(end_bytes_, unit) / unit;
    if (shares_range() || units_ >= options_.queues) return {};
    return fail(Errc::kInvalidArgument,
                "{} cannot be shared out over {} queues with requests of {}; use fewer queues",
                format_size(end_bytes_), options_.queues, format_size(unit));
  }

  Result<> make_verifier() {
    if (content_.size() > 0) {
      verifier_ = make_content_verifier(std::move(content_), options_.content_path);
    }
    if (verifier_ || !options_.verify) return {};
    const Duration since_1970 = std::chrono::system_clock::now().time_since_epoch();
    const StampOptions stamps{.volume_bytes = end_bytes_,
                              .unit_bytes = report_.io_size_bytes,
                              .seed = report_.seed,
                              .first_generation = static_cast<std::uint64_t>(since_1970.count()),
                              .only_this_seed = options_.seed && !writes(options_.pattern)};
    return assign(verifier_, make_stamp_verifier(stamps));
  }

  /// Whether every queue uses the whole volume, and not a range of its own.
  [[nodiscard]] bool shares_range() const {
    return is_random(options_.pattern) && !report_.verified;
  }

  QueueJob timed_job(std::size_t index) {
    const std::uint32_t queues = options_.queues;
    const auto share = [&](std::uint64_t total) {
      return share_before(total, index + 1, queues) - share_before(total, index, queues);
    };
    // The queues take turns.
    const std::chrono::duration<double> spacing(options_.rate == 0 ? 0 : 1.0 / options_.rate);
    return {
        .pattern = options_.pattern,
        .unit_bytes = report_.io_size_bytes,
        .end_bytes = end_bytes_,
        .first_unit = shares_range() ? 0 : share_before(units_, index, queues),
        .units = shares_range() ? units_ : share(units_),
        .batch_size = options_.batch_size,
        .interval = spacing * queues,
        .first_due = spacing * index,
        .seed = Random::mix(Random::mix(report_.seed) + index),
        .verifier = verifier_.get(),
        .operations = share(options_.operations.value_or(options_.duration ? UINT64_MAX : units_)),
        .duration = options_.duration.value_or(Duration::max()),
        .failed = &failed_,
        .interrupted = options_.interrupted,
    };
  }

  /// Each queue reads what its neighbour wrote, since a write must be visible on every queue.
  Result<> read_back(std::vector<QueueOutcome>& timed) {
    if (const Errc status = queues_.front().flush(); status != Errc::kOk) {
      report_.findings.add(
          {.failures = 1, .first_problem = fmt::format("the flush failed: {}", describe(status))});
      return {};
    }
    const auto outcomes = run_jobs([&](std::size_t index) {
      const std::size_t neighbour = (index + 1) % timed.size();
      QueueJob job = timed_job(neighbour);
      job.pattern = Pattern::kRead;
      job.only = std::move(timed[neighbour].written);
      job.operations = std::count(job.only.begin(), job.only.end(), true);
      job.duration = Duration::max();
      job.interval = {};
      return job;
    });
    FARBLOCK_TRY(outcomes);
    for (const QueueOutcome& outcome : *outcomes) report_.findings.add(outcome.findings);
    return {};
  }

  Result<std::vector<QueueOutcome>> run_jobs(const std::function<QueueJob(std::size_t)>& job_of) {
    std::vector<QueueOutcome> outcomes(queues_.size());
    std::vector<std::jthread> threads;
    for (std::size_t index = 0; index < queues_.size(); ++index) {
      auto thread = os::start_thread(
          fmt::format("bench-{}", index),
          [this, index, &outcomes, job = job_of(index)] { outcomes[index] = run_job(index, job); });
      if (!thread) failed_ = true;
      FARBLOCK_TRY(thread);
      threads.push_back(std::move(*thread));
    }
    threads.clear();
    return outcomes;
  }

  QueueOutcome run_job(std::size_t index, const QueueJob& job) {
    const std::vector<unsigned>& cpus = options_.cpus;
    const Result<> pinned =
        cpus.empty() ? Result<>() : os::pin_this_thread(cpus[index % cpus.size()]);
    if (!pinned) failed_ = true;
    QueueOutcome outcome = queues_[index].run(job);
    if (!pinned) outcome.findings.add({.failures = 1, .first_problem = pinned.error().message});
    return outcome;
  }

  void sum_up(const std::vector<QueueOutcome>& outcomes) {
    TimePoint start = TimePoint::max();
    TimePoint end = TimePoint::min();
    for (const QueueOutcome& outcome : outcomes) {
      start = std::min(start, outcome.start);
      end = std::max(end, outcome.end);
      report_.total.add(outcome.counts);
      report_.queues.push_back(outcome.counts);
      report_.findings.add(outcome.findings);
    }
    report_.elapsed = end - start;
  }

  const BenchOptions& options_;
  BenchReport report_;
  os::Mapping content_;
  std::uint64_t end_bytes_ = 0;
  std::uint64_t units_ = 0;
  std::unique_ptr<Verifier> verifier_;
  std::vector<BenchQueue> queues_;
  std::atomic<bool> failed_ = false;
};

}  // namespace

void BenchCounts::add(const BenchCounts& other) {
  reads += other.reads;
  writes += other.writes;
  bytes += other.bytes;
  submits += other.submits;
  polls.hits += other.polls.hits;
  polls.misses += other.polls.misses;
  latencies.merge(other.latencies);
}

void BenchFindings::add(const BenchFindings& other) {
  failures += other.failures;
  mismatches += other.mismatches;
  checked_bytes += other.checked_bytes;
  unchecked_bytes += other.unchecked_bytes;
  if (first_problem.empty()) first_problem = other.first_problem;
}

Result<BenchReport> bench(const BenchOptions& options) { return Bench(options).run(); }

}  // namespace farblock::tools
