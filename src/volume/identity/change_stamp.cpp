#include "volume/identity/change_stamp.h"

#include <unistd.h>

#include <algorithm>
#include <string>

#include "os/bytes.h"
#include "os/text/units.h"
#include "volume/identity/storage_id.h"

namespace farblock::volume {
namespace {

// Partitioning tools start the first partition at 1 MiB.
constexpr std::array<std::uint64_t, 2> kHashedOffsets = {0, kMiB};
constexpr std::uint64_t kHashedBytes = 128 * kKiB;
constexpr std::uint64_t kLastWriteBytes = 4 * kKiB;

os::Fd open_local_backing_file(const File& file) {
  os::Fd backing = file.is_device() ? open_whole_backing_file(file.fd()) : os::Fd();
  return backing && is_on_local_filesystem(backing.get()) ? std::move(backing) : os::Fd();
}

}  // namespace

bool ChangeStamp::differs_from(const ChangeStamp& earlier) const {
  const bool both_timed = modified != Duration::zero() && earlier.modified != Duration::zero();
  const bool is_file = device_instance == 0;
  return size_bytes != earlier.size_bytes ||
         ((is_file || both_timed) && modified != earlier.modified) ||
         (device_instance == earlier.device_instance && sectors != earlier.sectors) ||
         (start_hash != 0 && earlier.start_hash != 0 && start_hash != earlier.start_hash);
}

ChangeDetector::ChangeDetector(const File& file)
    : file_(file),
      backing_(open_local_backing_file(file)),
      device_instance_(file.is_device() ? device_instance_of(file.fd()) : 0) {}

ChangeStamp ChangeDetector::take() const {
  struct stat status {};
  if (!file_.is_device()) {
    fstat(file_.fd(), &status);
    return {static_cast<std::uint64_t>(status.st_size), to_duration(status.st_mtim)};
  }
  if (backing_) fstat(backing_.get(), &status);
  return {0, to_duration(status.st_mtim), device_instance_, sectors_changed_on(file_.fd())};
}

ChangeStamp ChangeDetector::take_with_content() const {
  ChangeStamp stamp = take();
  std::string buffer(kHashedOffsets.size() * kHashedBytes, '\0');
  stamp.start_hash = hash_at(kHashedOffsets, buffer);
  return stamp;
}

LastWrites ChangeDetector::sample(const LastWrites::Offsets& offsets) const {
  LastWrites last{offsets};
  for (std::uint64_t& offset : last.offsets) offset = round_down(offset, kLastWriteBytes);
  std::array<char, LastWrites::kCount * kLastWriteBytes> buffer{};
  last.hash = hash_at(last.offsets, buffer);
  return last;
}

bool ChangeDetector::content_differs(const LastWrites& earlier) const {
  if (earlier.hash == 0) return false;
  const std::uint64_t hash = sample(earlier.offsets).hash;
  return hash != 0 && hash != earlier.hash;
}

std::uint64_t ChangeDetector::hash_at(std::span<const std::uint64_t> offsets,
                                      std::span<char> content) const {
  const off_t end = lseek(file_.fd(), 0, SEEK_END);
  if (end < 0) return 0;
  const std::uint64_t block_bytes = file_.info().block_size_bytes;
  const std::uint64_t size_bytes =
      file_.is_device() ? round_down(end, block_bytes) : round_up(end, block_bytes);
  // What lies beyond the end counts as zeros, so that adding a hole leaves the hash as it is.
  const std::uint64_t each_bytes = content.size() / offsets.size();
  for (std::size_t i = 0; i < offsets.size(); ++i) {
    if (offsets[i] >= size_bytes) continue;
    const iovec segment{&content[i * each_bytes], std::min(each_bytes, size_bytes - offsets[i])};
    const Request read{
        .offset_bytes = offsets[i], .length_bytes = segment.iov_len, .segments = {&segment, 1}};
    if (file_.transfer(read) != 0) return 0;
  }
  return hash_of({content.data(), content.size()});
}

bool ChangeDetector::was_only_enlarged(const ChangeStamp& earlier, const ChangeStamp& now) const {
  if (now.size_bytes <= earlier.size_bytes || earlier.start_hash == 0 ||
      now.start_hash != earlier.start_hash) {
    return false;
  }
  // The old end's page, or huge page, counts as data.
  struct stat status {};
  fstat(file_.fd(), &status);
  const std::uint64_t added =
      round_up(earlier.size_bytes, std::max<blksize_t>(status.st_blksize, 1));
  return lseek(file_.fd(), static_cast<off_t>(added), SEEK_DATA) < 0 && errno == ENXIO;
}

Duration wall_time() { return std::chrono::system_clock::now().time_since_epoch(); }

Duration to_duration(const timespec& time) {
  // A file can be given any time, and Duration holds only 292 years.
  constexpr time_t kMaxSeconds = 9'000'000'000;
  return std::chrono::seconds(std::clamp(time.tv_sec, -kMaxSeconds, kMaxSeconds)) +
         Duration(time.tv_nsec);
}

}  // namespace farblock::volume
