#include "tools/perf/batch_load.h"

#include <algorithm>
#include <cstring>

namespace farblock::tools {
namespace {

// Never zero, and the length of the period is a prime.
std::byte check_byte(std::size_t position) { return static_cast<std::byte>(1 + position % 251); }

}  // namespace

BatchLoad::BatchLoad(const BatchOptions& options, std::uint64_t range_bytes,
                     const fabric::Slice& local, const fabric::RemoteRegion& remote)
    : one_by_one_(options.one_by_one),
      local_(local),
      distinct_(std::min<std::size_t>(options.ranges, local.size_bytes / range_bytes)),
      pages_(local.size_bytes, range_bytes),
      ranges_(options.ranges, {{local.data, range_bytes, local.region}, &remote}) {}

void BatchLoad::pick_ranges() {
  RandomPages pages = pages_;  // A copy stays in registers.
  for (fabric::BatchRange& range : ranges_) {
    const RandomPages::Pair pair = pages.next();
    range.local.data = local_.data + pair.local_offset_bytes;
    range.offset_bytes = pair.remote_offset_bytes;
  }
  pages_ = pages;
}

Errc BatchLoad::post(fabric::Endpoint& endpoint, bool reads, fabric::Post how) {
  if (posted_ == 0) pick_ranges();
  if (!one_by_one_)
    return reads ? endpoint.read_batch(ranges_, how) : endpoint.write_batch(ranges_, how);
  for (; posted_ < ranges_.size(); ++posted_) {
    const auto& [local, remote, offset_bytes] = ranges_[posted_];
    const fabric::Post each = posted_ + 1 < ranges_.size() ? fabric::Post{.silent = true} : how;
    const Errc code = reads ? endpoint.read(local, *remote, offset_bytes, each)
                            : endpoint.write(local, *remote, offset_bytes, each);
    if (code != Errc::kOk) return code;
  }
  posted_ = 0;
  return Errc::kOk;
}

std::span<const fabric::BatchRange> BatchLoad::fill() {
  const std::size_t range_bytes = ranges_.front().local.size_bytes;
  for (std::size_t i = 0; i < distinct_; ++i) {
    ranges_[i].local.data = local_.data + i * range_bytes;
    ranges_[i].offset_bytes = (distinct_ - 1 - i) * range_bytes;
  }
  for (std::size_t at = 0; at < distinct_ * range_bytes; ++at) local_.data[at] = check_byte(at);
  return std::span(ranges_).first(distinct_);
}

void BatchLoad::clear() {
  std::memset(local_.data, 0, distinct_ * ranges_.front().local.size_bytes);
}

bool BatchLoad::holds_what_was_filled() const {
  for (std::size_t at = 0; at < distinct_ * ranges_.front().local.size_bytes; ++at) {
    if (local_.data[at] != check_byte(at)) return false;
  }
  return true;
}

}  // namespace farblock::tools
