// Uses write marks where the server has them, and checksums elsewhere.
#include "consistent_reader.h"

#include <xxhash.h>

#include <algorithm>
#include <random>

#include "os/error.h"

namespace farblock::nbd {
namespace {

// The largest block size.
constexpr std::uint64_t kMinPartBytes = 64 * 1024;
// 128 MiB of checksums. A volume of over 1 TiB has larger parts.
constexpr std::uint64_t kMaxParts = 16 * 1024 * 1024;
constexpr std::uint64_t kScanBytes = 4 * 1024 * 1024;

Result<> refuse_if_written(Written written) {
  if (written == Written::kNo) return {};
  return fail(Errc::kBusy,
              "the volume {} written after the first read, so a copy would mix old and new data; "
              "add snapshot=true, stop or pause its writer and connect again, or add "
              "allow-inconsistent=true",
              written == Written::kYes ? "was" : "may have been");
}

}  // namespace

Result<> ConsistentReader::read(std::uint64_t offset_bytes, std::span<std::byte> data) {
  if (!begun_) FARBLOCK_TRY(begin());
  if (!checksums_.empty()) return read_and_compare(offset_bytes, data);
  FARBLOCK_TRY(disk_.read(offset_bytes, data));
  return confirm_unwritten();
}

Result<ExtentMap> ConsistentReader::extents(std::uint64_t offset_bytes, std::uint64_t size_bytes) {
  FARBLOCK_TRY(take_first_mark());
  if (has_marks_) {
    auto map = disk_.extents(offset_bytes, size_bytes);
    FARBLOCK_TRY(map);
    const Result<> unwritten = confirm_unwritten();
    if (unwritten) return map;
    if (unwritten.error().code != Errc::kBusy) return fail(unwritten.error());
  }
  return ExtentMap{{{offset_bytes, size_bytes}}, offset_bytes + size_bytes};
}

Result<> ConsistentReader::take_first_mark() {
  const std::lock_guard lock(mutex_);
  if (marked_) return {};
  const auto first = disk_.write_mark();
  const auto second = first ? disk_.write_mark() : first;
  FARBLOCK_TRY(second);
  first_mark_ = *second;
  has_marks_ = written_between(*first, *second) != Written::kUnknown;
  marked_ = true;
  return {};
}

Result<> ConsistentReader::begin() {
  FARBLOCK_TRY(take_first_mark());
  const std::lock_guard lock(mutex_);
  if (!begun_ && !has_marks_) FARBLOCK_TRY(take_checksums());
  begun_ = true;
  return {};
}

Result<> ConsistentReader::take_checksums() {
  seed_ = std::random_device()();
  summed_bytes_ = disk_.size_bytes();
  part_bytes_ = kMinPartBytes;
  while (summed_bytes_ / part_bytes_ > kMaxParts) part_bytes_ *= 2;
  std::vector<std::uint64_t> checksums;
  std::vector<std::byte> buffer(std::max(kScanBytes, part_bytes_));
  for (std::uint64_t offset = 0; offset < summed_bytes_; offset += buffer.size()) {
    const auto data = std::span(buffer).first(std::min(buffer.size(), summed_bytes_ - offset));
    FARBLOCK_TRY(disk_.read(offset, data));
    for (std::size_t at = 0; at < data.size(); at += part_bytes_) {
      checksums.push_back(checksum(data.subspan(at)));
    }
  }
  checksums_ = std::move(checksums);
  return {};
}

Result<> ConsistentReader::read_and_compare(std::uint64_t offset_bytes, std::span<std::byte> data) {
  const std::uint64_t end_bytes = offset_bytes + data.size();
  if (end_bytes > summed_bytes_) return refuse_if_written(Written::kUnknown);  // It has grown.
  const std::uint64_t first_part = offset_bytes / part_bytes_;
  const std::uint64_t end_part = (end_bytes + part_bytes_ - 1) / part_bytes_;
  const std::uint64_t start_bytes = first_part * part_bytes_;
  std::vector<std::byte> parts(std::min(end_part * part_bytes_, summed_bytes_) - start_bytes);
  FARBLOCK_TRY(disk_.read(start_bytes, parts));
  for (std::uint64_t part = first_part; part < end_part; ++part) {
    if (checksum(std::span(parts).subspan((part - first_part) * part_bytes_)) != checksums_[part]) {
      return refuse_if_written(Written::kYes);
    }
  }
  std::copy_n(parts.data() + (offset_bytes - start_bytes), data.size(), data.data());
  return {};
}

// Any mark that was started after our read had ended will do, so threads that wait here share one.
Result<> ConsistentReader::confirm_unwritten() {
  const std::uint64_t too_early = marks_started_;
  const std::lock_guard lock(mutex_);
  if (written_ == Written::kNo && last_mark_ <= too_early) {
    const std::uint64_t number = ++marks_started_;
    const auto mark = disk_.write_mark();
    FARBLOCK_TRY(mark);
    written_ = written_between(first_mark_, *mark);
    last_mark_ = number;
  }
  return refuse_if_written(written_);
}

std::uint64_t ConsistentReader::checksum(std::span<const std::byte> data) const {
  return XXH3_64bits_withSeed(data.data(), std::min(data.size(), part_bytes_), seed_);
}

}  // namespace farblock::nbd
