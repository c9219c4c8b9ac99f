// Keeps one queue of a benchmark full.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "farblock/disk.h"
#include "tools/bench/bench.h"
#include "tools/bench/verifier.h"

namespace farblock::tools {

/// What one queue does. The volume is cut into units, and each request is one of them.
struct QueueJob {
  Pattern pattern = Pattern::kRead;
  std::uint32_t unit_bytes = 0;
  /// The end of the tested range. The unit that crosses it is shortened.
  std::uint64_t end_bytes = 0;
  /// The queue's range. With a verifier, no other queue uses it meanwhile.
  std::uint64_t first_unit = 0;
  std::uint64_t units = 0;
  std::uint32_t batch_size = 0;
  /// If not zero, request N is due at `first_due` plus N of these after the start.
  std::chrono::duration<double> interval{};
  std::chrono::duration<double> first_due{};
  std::uint64_t seed = 0;
  Verifier* verifier = nullptr;
  /// The units of the range that a sequential pattern visits. If it is empty, it visits all.
  std::vector<bool> only;

  std::uint64_t operations = 0;
  Duration duration = Duration::max();
  /// Shared by all queues, and set by the first whose request fails.
  std::atomic<bool>* failed = nullptr;
  const std::atomic<bool>* interrupted = nullptr;
};

struct QueueOutcome {
  TimePoint start;
  TimePoint end;
  BenchCounts counts;
  BenchFindings findings;
  /// The units of the range that were written. It is empty without a verifier.
  std::vector<bool> written;
};

/// A queue, and a buffer with 2 * depth units: one to read into and one to write from for each
/// request, so that reads do not replace the random data.
struct BenchQueue {
  Buffer buffer;
  Queue queue;
  std::uint32_t depth;

  static Result<BenchQueue> open(Disk& disk, std::uint32_t depth, std::uint32_t unit_bytes,
                                 Pattern pattern);

  /// Returns with no request in flight. Its loop does not allocate, and reads the clock once for
  /// each batch of completions.
  QueueOutcome run(const QueueJob& job);
  /// Flushes between runs. Disk::flush() would need one more queue, which the disk may not have.
  Errc flush();
};

}  // namespace farblock::tools
