// The counters of an I/O path. One thread writes them with plain stores, and any thread reads them.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cstdint>
#include <numeric>

#include "block/op.h"
#include "farblock/result.h"
#include "os/bytes.h"
#include "os/clock.h"

namespace farblock::block {

/// Thread: one adds, and any reads. It uses no lock and no atomic read-modify-write.
class Counter {
 public:
  void add(std::uint64_t amount = 1) { value_.store(get() + amount, std::memory_order_relaxed); }
  [[nodiscard]] std::uint64_t get() const { return value_.load(std::memory_order_relaxed); }

 private:
  std::atomic<std::uint64_t> value_{0};
};

/// The `operation` label of the metrics, by Op.
inline constexpr std::array<const char*, kOpCount> kOpMetricNames = {"read", "write", "flush",
                                                                     "discard", "write_zeroes"};
/// Greater than every Errc.
inline constexpr std::size_t kErrorCauses = 32;

/// The latencies of the requests that a LatencySampler picked.
struct Histogram {
  static constexpr std::size_t kBuckets = 26;
  /// The longest time in a bucket: 1 µs, doubling up to 17 s. The last bucket has no bound.
  static constexpr Duration bound(std::size_t bucket) {
    return bucket + 1 < kBuckets ? Duration(std::int64_t{1000} << bucket) : Duration::max();
  }
  static constexpr std::size_t bucket_of(Duration time) {
    const auto below_us =
        static_cast<std::uint64_t>(std::max(time - Duration(1), {}).count()) / 1000;
    return std::min<std::size_t>(std::bit_width(below_us), kBuckets - 1);
  }

  std::array<std::uint64_t, kBuckets> buckets{};  ///< Not cumulative.
  Duration sum{};

  [[nodiscard]] std::uint64_t count() const {
    return std::accumulate(buckets.begin(), buckets.end(), std::uint64_t{0});
  }
};

/// A snapshot of one IoStats, or the sum of several. No number ever falls.
struct IoCounts {
  std::array<std::uint64_t, kOpCount> operations{};  ///< Successful requests, by Op.
  std::array<std::uint64_t, kOpCount> bytes{};       ///< Their sizes, by Op.
  std::array<std::uint64_t, kErrorCauses> errors{};  ///< Failed requests, by Errc.
  Histogram latency;
  /// Count the requests that change the volume, failed ones too. If equal, none was in flight.
  std::uint64_t changes_begun = 0;
  std::uint64_t changes_ended = 0;
};

/// One worker's counts for one volume or disk. Thread: as Counter.
class alignas(kFalseSharingBytes) IoStats {
 public:
  void succeeded(Op op, std::uint64_t size_bytes) {
    Totals& totals = succeeded_[index_of(op)];
    totals.operations.add();
    totals.bytes.add(size_bytes);
  }
  void failed(Errc cause) { errors_[static_cast<std::size_t>(cause) % kErrorCauses].add(); }
  void timed(Duration latency) {
    buckets_[Histogram::bucket_of(latency)].add();
    latency_ns_.add(static_cast<std::uint64_t>(latency.count()));
  }

  /// Call the first before a request can change the volume, and the second once it no longer can.
  /// The fences order the counts with the volume's data. They cost no instruction on x86.
  void begin_change() {
    changes_begun_.add();
    std::atomic_thread_fence(std::memory_order_release);
  }
  void end_change() {
    std::atomic_thread_fence(std::memory_order_release);
    changes_ended_.add();
  }

  void add_to(IoCounts& total) const {
    total.changes_ended += changes_ended_.get();
    std::atomic_thread_fence(std::memory_order_acquire);
    total.changes_begun += changes_begun_.get();
    for (std::size_t i = 0; i < kOpCount; ++i) {
      total.operations[i] += succeeded_[i].operations.get();
      total.bytes[i] += succeeded_[i].bytes.get();
    }
    for (std::size_t i = 0; i < kErrorCauses; ++i) total.errors[i] += errors_[i].get();
    for (std::size_t i = 0; i < buckets_.size(); ++i) total.latency.buckets[i] += buckets_[i].get();
    total.latency.sum += Duration(latency_ns_.get());
  }

 private:
  struct Totals {
    Counter operations;
    Counter bytes;
  };

  Counter changes_begun_;
  Counter changes_ended_;
  std::array<Totals, kOpCount> succeeded_;
  Counter latency_ns_;
  std::array<Counter, Histogram::kBuckets> buckets_;
  std::array<Counter, kErrorCauses> errors_;
};

/// Picks the requests to time, since reading the clock for each would slow them all. Thread: one.
class LatencySampler {
 public:
  /// A prime, so that no place in a batch is favoured.
  static constexpr std::uint32_t kOneIn = 31;

  /// Returns the time for the first request and every kOneIn-th after it, and else TimePoint{}.
  TimePoint start() {
    if (--left_ != 0) [[likely]] {
      return {};
    }
    left_ = kOneIn;
    return os::now();
  }
  static void finish(TimePoint started, IoStats& stats) {
    if (started != TimePoint{}) [[unlikely]] {
      stats.timed(os::now() - started);
    }
  }

 private:
  std::uint32_t left_ = 1;
};

}  // namespace farblock::block
