// What an I/O path counts: one thread writes, with plain stores, and any thread takes a snapshot.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cstdint>

#include "farblock/result.h"
#include "os/bytes.h"
#include "os/clock.h"

namespace farblock::os {

/// Thread: one adds; any reads. No lock and no atomic read-modify-write.
class Counter {
 public:
  void add(std::uint64_t amount = 1) { value_.store(get() + amount, std::memory_order_relaxed); }
  [[nodiscard]] std::uint64_t get() const { return value_.load(std::memory_order_relaxed); }

 private:
  std::atomic<std::uint64_t> value_{0};
};

/// In the order of protocol::Kind.
enum class IoKind : std::uint8_t { kRead, kWrite, kFlush, kDiscard, kWriteZeroes };
inline constexpr std::array<const char*, 5> kIoKindNames = {"read", "write", "flush", "discard",
                                                            "write_zeroes"};
inline constexpr std::size_t kIoKinds = kIoKindNames.size();
/// Above every Errc.
inline constexpr std::size_t kErrorCauses = 32;

/// Of the requests that were timed; see Sampler.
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
    std::uint64_t total = 0;
    for (const std::uint64_t bucket : buckets) total += bucket;
    return total;
  }
};

/// A snapshot. Every number only rises.
struct IoCounts {
  std::array<std::uint64_t, kIoKinds> operations{};  ///< By IoKind: those that succeeded.
  std::array<std::uint64_t, kIoKinds> bytes{};       ///< Of those.
  std::array<std::uint64_t, kErrorCauses> errors{};  ///< By Errc: those that failed.
  Histogram latency;
  /// Requests that change the volume, whatever their result. If these are equal, none was under
  /// way.
  std::uint64_t changes_begun = 0;
  std::uint64_t changes_ended = 0;
};

/// One worker's counts for one volume or disk. Thread: as Counter.
class alignas(kFalseSharingBytes) IoTally {
 public:
  void succeeded(IoKind kind, std::uint64_t size_bytes) {
    Done& done = done_[static_cast<std::size_t>(kind)];
    done.operations.add();
    done.bytes.add(size_bytes);
  }
  void failed(Errc cause) { errors_[static_cast<std::size_t>(cause) % kErrorCauses].add(); }
  void timed(Duration latency) {
    buckets_[Histogram::bucket_of(latency)].add();
    latency_ns_.add(static_cast<std::uint64_t>(latency.count()));
  }

  /// Before a request can change the volume, and once it no longer can. The fences order the counts
  /// with the volume's data; they are no instruction on x86.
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
    for (std::size_t i = 0; i < kIoKinds; ++i) {
      total.operations[i] += done_[i].operations.get();
      total.bytes[i] += done_[i].bytes.get();
    }
    for (std::size_t i = 0; i < kErrorCauses; ++i) total.errors[i] += errors_[i].get();
    for (std::size_t i = 0; i < buckets_.size(); ++i) total.latency.buckets[i] += buckets_[i].get();
    total.latency.sum += Duration(latency_ns_.get());
  }

 private:
  struct Done {
    Counter operations;
    Counter bytes;
  };

  Counter changes_begun_;
  Counter changes_ended_;
  std::array<Done, kIoKinds> done_;
  Counter latency_ns_;
  std::array<Counter, Histogram::kBuckets> buckets_;
  std::array<Counter, kErrorCauses> errors_;
};

/// Picks the requests to time, since reading the clock for each would slow them all. Thread: one.
class Sampler {
 public:
  /// A prime, so that no place in a batch is favoured.
  static constexpr std::uint32_t kOneIn = 31;

  /// The time for the first request and each kOneIn-th after it; otherwise TimePoint{}.
  TimePoint start() {
    if (--left_ != 0) [[likely]] {
      return {};
    }
    left_ = kOneIn;
    return now();
  }
  static void finish(TimePoint started, IoTally& tally) {
    if (started != TimePoint{}) [[unlikely]] {
      tally.timed(now() - started);
    }
  }

 private:
  std::uint32_t left_ = 1;
};

}  // namespace farblock::os
