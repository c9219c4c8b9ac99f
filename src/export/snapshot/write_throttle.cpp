#include "export/snapshot/write_throttle.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "export/snapshot/source.h"
#include "os/error.h"
#include "os/thread/thread.h"

namespace farblock::exports::snapshots {
namespace {

// A small write costs the disk and the filesystem about as much as one of this size.
constexpr std::uint64_t kMinCostBytes = 32 * kKiB;
constexpr std::uint64_t kMaxCostBytes = 4 * kMiB;
constexpr std::uint64_t kBudgetBytes = 8 * kMiB;
constexpr std::uint64_t kMaxOwedBytes = 64 * kMiB;
constexpr Duration kLate = std::chrono::milliseconds(20);

constexpr std::uint64_t kWriteBackBytes = 2 * kMiB;
constexpr Duration kMinAdvanceTime = std::chrono::milliseconds(5);
constexpr Duration kCacheFlushInterval = std::chrono::milliseconds(25);

Result<> write_back(volume::Volume& volume, Range range) {
  constexpr unsigned kWriteAndWait =
      SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER;
  // The volume syncs through another descriptor, so it still gets an error that this call reports.
  if (range.empty() ||
      sync_file_range(volume.regular_file(), range.begin, range.size(), kWriteAndWait) == 0) {
    return {};
  }
  return fail(Errc::kIo, "cannot write back {}: {}", volume.storage_name(),
              errno_error(errno).message);
}

// A reflink or a write may have to wait for the filesystem's log, and that for the disk's own
// cache. Syncing another file empties the cache, and takes no lock of the source. btrfs skips the
// sync of a file that has not changed.
Result<> flush_disk_cache(int neighbour_fd) {
  if (futimens(neighbour_fd, nullptr) == 0 && fsync(neighbour_fd) == 0) return {};
  return fail_errno("cannot sync the snapshot's file");
}

}  // namespace

// Each round cleans what was dirtied behind the position, and then moves that on for as long again.
// Small pieces keep the disk's queue short, since a write may have to wait for its page's I/O.
Result<> WriteThrottle::clean(int neighbour_fd, const std::stop_token& stop) {
  renew();
  FARBLOCK_TRY(assign(timer_, os::start_thread("fb-snap-timer", [this] { grant_when_late(); })));
  FARBLOCK_TRY(source_.write_gate.add(shared_from_this(), stop));
  volume::Volume& volume = *source_.volume;
  DataFinder finder(volume, volume.info().block_size_bytes);
  TimePoint cache_flushed_at = os::now();
  for (Range rest{0, volume.size_bytes()}; !stop.stop_requested();) {
    if (os::now() - cache_flushed_at > kCacheFlushInterval) {
      FARBLOCK_TRY(flush_disk_cache(neighbour_fd));
      cache_flushed_at = os::now();
    }
    const TimePoint began = os::now();
    FARBLOCK_TRY(write_back(volume, {0, rest.begin}));
    renew();
    if (rest.empty()) break;
    const TimePoint until = os::now() + std::max(os::now() - began, kMinAdvanceTime);
    do {
      const auto data = finder.first_data(rest);
      FARBLOCK_TRY(data);
      const Range piece = Range{data->begin, rest.end}.first(kWriteBackBytes);
      FARBLOCK_TRY(write_back(volume, piece));
      rest.begin = piece.end;
    } while (!rest.empty() && os::now() < until);
  }
  return {};
}

void WriteThrottle::renew() {
  const std::lock_guard lock(mutex_);
  grant(kBudgetBytes);
  renewed_at_ = granted_at_;
}

void WriteThrottle::stop() {
  source_.write_gate.remove(*this);
  std::unique_lock lock(mutex_);
  stopped_ = true;
  lock.unlock();
  stopping_.notify_one();
  timer_ = {};
}

bool WriteThrottle::admits(std::uint64_t offset_bytes, std::uint64_t length_bytes) {
  const std::uint64_t cost_bytes = std::clamp(length_bytes, kMinCostBytes, kMaxCostBytes);
  const std::lock_guard lock(mutex_);
  if (admitted_.contains(offset_bytes)) return true;
  if (budget_bytes_ == 0) {
    if (refused_bytes_ < kMaxOwedBytes && refused_.insert(offset_bytes).second) {
      refused_bytes_ += cost_bytes;
    }
    return false;
  }
  budget_bytes_ -= std::min(budget_bytes_, cost_bytes);
  admitted_.insert(offset_bytes);
  return true;
}

// The changes that wait go first, so that no queue is left out round after round.
void WriteThrottle::grant(std::uint64_t budget_bytes) {
  budget_bytes_ = budget_bytes - std::min(budget_bytes, std::exchange(refused_bytes_, 0));
  admitted_.swap(refused_);
  refused_.clear();
  granted_at_ = os::now();
  if (!admitted_.empty()) source_.write_gate.wake();
}

// The interval grows, or a writer could dirty pages faster than a slow disk takes them, for ever.
void WriteThrottle::grant_when_late() {
  std::unique_lock lock(mutex_);
  while (!stopped_) {
    const TimePoint due = granted_at_ + kLate + (granted_at_ - renewed_at_) / 32;
    if (os::now() >= due) {
      grant(budget_bytes_);
    } else {
      stopping_.wait_until(lock, due);
    }
  }
}

}  // namespace farblock::exports::snapshots
