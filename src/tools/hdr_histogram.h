// A histogram of latencies that is cheap enough to record every operation.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>

#include "os/clock.h"

namespace farblock::tools {

/// The minimum, mean and maximum are exact, and a percentile is within 0.8%. The daemons' counters
/// use block::Histogram instead, whose 26 buckets suit Prometheus. Thread: one.
class HdrHistogram {
 public:
  void record(Duration latency) {
    const auto ns = static_cast<std::uint64_t>(std::max<Duration::rep>(latency.count(), 0));
    ++buckets_[bucket_of(ns)];
    ++count_;
    sum_ns_ += ns;
    min_ns_ = std::min(min_ns_, ns);
    max_ns_ = std::max(max_ns_, ns);
  }

  void merge(const HdrHistogram& other) {
    for (std::size_t i = 0; i < buckets_.size(); ++i) buckets_[i] += other.buckets_[i];
    count_ += other.count_;
    sum_ns_ += other.sum_ns_;
    min_ns_ = std::min(min_ns_, other.min_ns_);
    max_ns_ = std::max(max_ns_, other.max_ns_);
  }

  [[nodiscard]] std::uint64_t count() const { return count_; }
  // These four return zero while the histogram is empty.
  [[nodiscard]] Duration min() const { return Duration(count_ == 0 ? 0 : min_ns_); }
  [[nodiscard]] Duration max() const { return Duration(max_ns_); }
  [[nodiscard]] Duration mean() const { return Duration(count_ == 0 ? 0 : sum_ns_ / count_); }
  /// Returns the latency that this share of the operations, from 0 to 1, did not exceed.
  [[nodiscard]] Duration percentile(double share) const {
    const auto rank = static_cast<std::uint64_t>(std::ceil(share * static_cast<double>(count_)));
    if (rank >= count_) return max();
    std::uint64_t seen = 0;
    std::size_t bucket = 0;
    while ((seen += buckets_[bucket]) < rank) ++bucket;
    return Duration(std::clamp(middle_of(bucket), min_ns_, max_ns_));
  }

 private:
  // Each power of two is cut into 2^kBits buckets.
  static constexpr unsigned kBits = 6;

  static std::size_t bucket_of(std::uint64_t ns) {
    const unsigned shift = std::bit_width(ns >> (kBits + 1));
    return (std::size_t{shift} << kBits) + (ns >> shift);
  }
  static std::uint64_t middle_of(std::size_t bucket) {
    const std::size_t shift = std::max<std::size_t>(bucket >> kBits, 1) - 1;
    const std::uint64_t start = (bucket - (shift << kBits)) << shift;
    return start + (std::uint64_t{1} << shift) / 2;
  }

  std::array<std::uint64_t, (64 - kBits) << kBits> buckets_{};
  std::uint64_t count_ = 0;
  std::uint64_t sum_ns_ = 0;
  std::uint64_t min_ns_ = UINT64_MAX;
  std::uint64_t max_ns_ = 0;
};

}  // namespace farblock::tools
