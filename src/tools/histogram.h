// A histogram of latencies that is cheap enough to take every operation.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

#include "os/clock.h"

namespace farblock::tools {

/// The minimum, mean and maximum are exact; a percentile is within 0.8%. Thread: one.
class Histogram {
 public:
  void record(Duration latency) {
    const auto ns = static_cast<std::uint64_t>(std::max<Duration::rep>(latency.count(), 0));
    ++buckets_[bucket_of(ns)];
    ++count_;
    sum_ns_ += ns;
    min_ns_ = std::min(min_ns_, ns);
    max_ns_ = std::max(max_ns_, ns);
  }

  void merge(const Histogram& other);

  [[nodiscard]] std::uint64_t count() const { return count_; }
  // All are zero while it is empty.
  [[nodiscard]] Duration min() const { return Duration(count_ == 0 ? 0 : min_ns_); }
  [[nodiscard]] Duration max() const { return Duration(max_ns_); }
  [[nodiscard]] Duration mean() const { return Duration(count_ == 0 ? 0 : sum_ns_ / count_); }
  /// The latency that this share of the operations, from 0 to 1, did not exceed.
  [[nodiscard]] Duration percentile(double share) const;

 private:
  // Each power of two is cut into 2^kBits buckets.
  static constexpr unsigned kBits = 6;

  static std::size_t bucket_of(std::uint64_t ns) {
    const unsigned shift = std::bit_width(ns >> (kBits + 1));
    return (std::size_t{shift} << kBits) + (ns >> shift);
  }
  static std::uint64_t middle_of(std::size_t bucket);

  std::array<std::uint64_t, (64 - kBits) << kBits> buckets_{};
  std::uint64_t count_ = 0;
  std::uint64_t sum_ns_ = 0;
  std::uint64_t min_ns_ = UINT64_MAX;
  std::uint64_t max_ns_ = 0;
};

}  // namespace farblock::tools
