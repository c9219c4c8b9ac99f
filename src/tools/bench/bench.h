// The work of `farblock bench`.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "farblock/disk.h"
#include "os/thread/waiter.h"
#include "tools/hdr_histogram.h"

namespace farblock::tools {

enum class Pattern : std::uint8_t { kRead, kWrite, kRandomRead, kRandomWrite, kRandomReadWrite };

constexpr bool writes(Pattern pattern) {
  return pattern != Pattern::kRead && pattern != Pattern::kRandomRead;
}
constexpr bool is_random(Pattern pattern) {
  return pattern != Pattern::kRead && pattern != Pattern::kWrite;
}

struct BenchOptions {
  std::string address;
  /// The disk is opened for writing only if the pattern writes.
  DiskOptions disk;
  Pattern pattern = Pattern::kRandomRead;
  /// If neither is set, a request has 4 KiB, or one block if that is more.
  std::optional<std::uint32_t> io_size_bytes;
  std::optional<std::uint32_t> blocks_per_io;
  std::uint32_t depth = 32;  ///< Requests in flight on each queue.
  std::uint32_t queues = 1;  ///< Each queue has a thread.
  /// If not empty, the threads are pinned to these in turn.
  std::vector<unsigned> cpus;
  /// Requests for each submit, at most `depth`. Zero means as many as have completed.
  std::uint32_t batch_size = 0;
  /// Requests a second, of all queues together, evenly spaced. Zero means no limit.
  std::uint32_t rate = 0;

  /// The run ends at the first of these; with neither, after one pass over the volume.
  std::optional<Duration> duration;
  std::optional<std::uint64_t> operations;  ///< Of all queues together.
  /// The run ends early once this is set.
  const std::atomic<bool>* interrupted = nullptr;

  bool verify = false;
  /// If not empty, verifies against this file and not by stamps.
  std::string content_path;
  /// Seeds the offsets and stamps. If it is set, a read-only run refuses stamps of another seed.
  std::optional<std::uint64_t> seed;
  /// Allows writes to a volume that is not in RAM, is shared, or is taken by force.
  bool overwrite = false;
};

/// What one queue did, or the sum of several.
struct BenchCounts {
  std::uint64_t reads = 0;
  std::uint64_t writes = 0;
  std::uint64_t bytes = 0;
  std::uint64_t submits = 0;
  os::PollCounts polls;
  HdrHistogram latencies;
  unsigned cpu = 0;  ///< Where its thread last ran.

  void add(const BenchCounts& other);
};

/// What went wrong and what was verified, in the timed run and in the reading back after it.
struct BenchFindings {
  std::uint64_t failures = 0;    ///< Requests that failed. The first ends the run.
  std::uint64_t mismatches = 0;  ///< Reads that returned wrong data.
  std::uint64_t checked_bytes = 0;
  std::uint64_t unchecked_bytes = 0;
  std::string first_problem;

  void add(const BenchFindings& other);
};

struct BenchReport {
  std::string transport;
  std::uint32_t io_size_bytes = 0;
  std::uint64_t seed = 0;
  bool verified = false;
  Duration elapsed{};
  BenchCounts total;
  std::vector<BenchCounts> queues;
  BenchFindings findings;
};

/// Runs the benchmark. It fails only if the run cannot start; later problems are in the findings.
Result<BenchReport> bench(const BenchOptions& options);

}  // namespace farblock::tools
