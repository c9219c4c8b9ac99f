// Merging histograms and reading percentiles off them.
#include "tools/histogram.h"

#include <cmath>

namespace farblock::tools {

void Histogram::merge(const Histogram& other) {
  for (std::size_t i = 0; i < buckets_.size(); ++i) buckets_[i] += other.buckets_[i];
  count_ += other.count_;
  sum_ns_ += other.sum_ns_;
  min_ns_ = std::min(min_ns_, other.min_ns_);
  max_ns_ = std::max(max_ns_, other.max_ns_);
}

std::uint64_t Histogram::middle_of(std::size_t bucket) {
  const std::size_t shift = std::max<std::size_t>(bucket >> kBits, 1) - 1;
  const std::uint64_t start = (bucket - (shift << kBits)) << shift;
  return start + (std::uint64_t{1} << shift) / 2;
}

Duration Histogram::percentile(double share) const {
  const auto rank = static_cast<std::uint64_t>(std::ceil(share * static_cast<double>(count_)));
  if (rank >= count_) return max();
  std::uint64_t seen = 0;
  std::size_t bucket = 0;
  while ((seen += buckets_[bucket]) < rank) ++bucket;
  return Duration(std::clamp(middle_of(bucket), min_ns_, max_ns_));
}

}  // namespace farblock::tools
