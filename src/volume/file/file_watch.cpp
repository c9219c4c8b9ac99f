#include "volume/file/file_watch.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>

#include "os/error.h"
#include "os/file.h"

namespace farblock::volume {
namespace {

// Flushes make the watch idle once in each interval, after a burst of several.
constexpr Duration kIdleInterval = std::chrono::milliseconds(100);
constexpr int kIdleBurst = 16;

// Asking for a file's times is costly: NFS writes its cache out, and since Linux 6.13 the next
// write has to store a new time.
constexpr unsigned kAllButTimes = STATX_INO | STATX_NLINK | STATX_SIZE;

bool is_same_inode(const struct statx& one, const struct statx& other) {
  return one.stx_ino == other.stx_ino && one.stx_dev_major == other.stx_dev_major &&
         one.stx_dev_minor == other.stx_dev_minor;
}

// Without symbolic links, which may be pointed elsewhere for the next start. A reader loses nothing
// when its file's name goes, and that is how a new version of an image is published.
std::string name_to_watch(const File& file, const std::string& path) {
  std::error_code ignored;
  std::string real = std::filesystem::canonical(path, ignored);
  struct statx named {};
  struct statx open {};
  const bool is_open_file = statx(AT_FDCWD, real.c_str(), 0, STATX_INO, &named) == 0 &&
                            statx(file.fd(), "", AT_EMPTY_PATH, STATX_INO, &open) == 0 &&
                            is_same_inode(named, open);
  if (!is_open_file || file.is_device() || file.info().read_only) real.clear();
  return real;
}

// An NFS client does not delete an open file, but renames it to .nfsXXXX until it is closed.
bool is_deleted_at_close(int fd) {
  std::error_code ignored;
  const auto path = std::filesystem::read_symlink(os::path_of_descriptor(fd), ignored);
  return path.filename().native().starts_with(".nfs");
}

}  // namespace

FileWatch::FileWatch(const File& file, MappedFile* mapped, const std::string& path,
                     ResolvedIdentity resolved, LogCallback sink)
    : file_(file),
      mapped_(mapped),
      path_(path),
      real_path_(name_to_watch(file, path)),
      sink_(std::move(sink)),
      in_pool_(resolved.in_pool),
      length_bytes_(std::min(file.length_bytes(), file.info().size_bytes)),
      flags_(resolved.record.phase == StorageRecord::Phase::kWriting ? 0 : kIdle),
      writes_(resolved.record.last_writes.offsets),
      record_(std::move(resolved.record)),
      writer_(std::move(resolved.writer)) {}

Result<> FileWatch::start() {
  // Asking a server could hang, and hold up the other volumes' ticks.
  if (!file_.is_local()) return {};
  events_.start();
  return periodic_check_.start([this] {
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (lock) tick();
  });
}

FileWatch::~FileWatch() {
  periodic_check_.stop();
  if (!writer_ || file_.info().read_only || (flags_ & kFailed) != 0) return;
  // Without the last sync, this one could take an error that is the next target's to report.
  if (synced_state_ != write_state()) {
    if (file_.is_local() && check()) go_idle(write_state());
    return;
  }
  // fdatasync has left the file's mtime unstored.
  if (!check() || (!file_.is_device() && fsync(file_.fd()) != 0)) return;
  record_.stamp = detector_.take_with_content();
  sample_last_writes();
  save(StorageRecord::Phase::kClosed);
}

// Call it after the change has been counted; see go_idle().
bool FileWatch::needs_check(const Request& request) const {
  // Such a write would restore the length of a truncated file, and so hide the truncation.
  const bool ends_file =
      request.offset_bytes + request.length_bytes >= length_bytes_.load(std::memory_order_relaxed);
  return (flags_ & (kIdle | kFailed)) != 0 || ends_file;
}

bool FileWatch::try_begin_write(const Request& request) {
  WriteTracker::Tally& tally = writes_.of_this_worker();
  tally.begin();
  if (needs_check(request)) {
    tally.end();
    return false;
  }
  tally.note_write(request.offset_bytes, os::now());
  return true;
}

bool FileWatch::begin_blocking_write(const Request& request) {
  WriteTracker::Tally& tally = writes_.shared();
  tally.begin();
  if (needs_check(request)) {
    const std::lock_guard lock(mutex_);
    if (!admit_write()) {
      tally.end();
      return false;
    }
  }
  if (request.operation == block::Op::kWrite) tally.note_write(request.offset_bytes, os::now());
  return true;
}

bool FileWatch::admit_write() {
  if (!check()) return false;
  if ((flags_ & kIdle) != 0) {
    events_.stop();
    record_.last_writes.hash = 0;
    save(StorageRecord::Phase::kWriting);
    flags_ &= ~kIdle;
  }
  return true;
}

bool FileWatch::may_go_idle_at_flush() const {
  return (flags_ & kIdle) == 0 && (file_.is_local() || file_.is_device()) &&
         idle_budget_used_until_.load() < os::coarse_now() + kIdleBurst * kIdleInterval &&
         write_state().has_value();
}

bool FileWatch::confirm_sync(WriteState state) {
  const std::lock_guard lock(mutex_);
  if (!check()) return false;
  if (state) synced_state_ = state;
  if (may_go_idle_at_flush() && go_idle(state)) {
    idle_budget_used_until_ =
        std::max(idle_budget_used_until_.load(), os::coarse_now()) + kIdleInterval;
  }
  if (file_.is_local() && (flags_ & kIdle) != 0 && record_.last_writes.hash == 0) {
    sample_last_writes();
  }
  return true;
}

bool FileWatch::confirm_quickly() const {
  struct statx status {};
  return (flags_ & kFailed) == 0 && !may_go_idle_at_flush() &&
         statx(file_.fd(), "", AT_EMPTY_PATH, kAllButTimes, &status) == 0 &&
         status.stx_nlink != 0 && status.stx_size >= length_bytes_.load();
}

void FileWatch::set_in_use(bool in_use) {
  if (in_use == (in_use_since_.load() != Duration::max())) return;
  in_use_since_ = in_use ? wall_time() : Duration::max();
}

std::optional<Volume::Damage> FileWatch::damage() const {
  if ((flags_ & kFailed) == 0) return std::nullopt;
  return damage_;
}

// A writable volume's own writes reach a device's count at any later time.
std::uint64_t FileWatch::outside_changes() const {
  if (!file_.info().read_only || !(file_.is_local() || file_.is_device())) return 0;
  const ChangeStamp stamp = detector_.take();
  return stamp.sectors + static_cast<std::uint64_t>(stamp.modified.count());
}

void FileWatch::tick() {
  if (!check() || (flags_ & kIdle) != 0) return;
  const WriteState now = write_state();
  if (std::exchange(ticked_state_, now) == now && go_idle(now)) return;
  record_.stamp = detector_.take();
  save(StorageRecord::Phase::kWriting);
}

bool FileWatch::check() {
  if (!admits_reads_) return false;
  // Read first: the file is lengthened before this is raised.
  const std::uint64_t min_bytes = length_bytes_;
  const bool knows_stamp = file_.is_local() && (flags_ & kIdle) != 0;
  const unsigned wanted = kAllButTimes | (knows_stamp ? STATX_MTIME | STATX_CTIME : 0);
  // An NFS client would answer from its cache, and miss what another host has done.
  const int flags = AT_EMPTY_PATH | AT_STATX_FORCE_SYNC;
  struct statx status {};
  if (file_.is_device()) {
    status.stx_size = lseek(file_.fd(), 0, SEEK_END);
  } else if (statx(file_.fd(), "", flags, wanted, &status) != 0) {
    if (errno == ESTALE || errno == ENOENT) fail_volume("deleted", false);
    return false;
  }
  if (status.stx_size < min_bytes) {
    fail_volume("shortened", false);
  } else if (file_.is_device()) {
    check_sectors();
  } else {
    if (knows_stamp) check_content(status);
    check_name(status);
  }
  return (flags_ & kFailed) == 0;
}

void FileWatch::check_name(const struct statx& status) {
  if (file_.info().read_only) return;
  struct statx named {};
  const bool has_name =
      !real_path_.empty() && statx(AT_FDCWD, real_path_.c_str(), 0, STATX_INO, &named) == 0;
  if (has_name && !is_same_inode(named, status)) return fail_volume("replaced", true);
  if (has_name) return;
  // A file that still has a link was only renamed.
  if (status.stx_nlink == 0 || (!file_.is_local() && is_deleted_at_close(file_.fd()))) {
    fail_volume("deleted", true);
  }
}

void FileWatch::check_content(const struct statx& status) {
  const ChangeStamp stamp{status.stx_size,
                          to_duration({status.stx_mtime.tv_sec, status.stx_mtime.tv_nsec})};
  const Duration changed = to_duration({status.stx_ctime.tv_sec, status.stx_ctime.tv_nsec});
  const bool differs = stamp.differs_from(record_.stamp);
  // The event of a `chmod` is taken here too, so that it excuses no later write.
  if (std::exchange(last_ctime_, changed) == changed && !differs) return;
  const bool touched = events_.take_attribute_change();
  if (!differs) return;
  // A file may be touched, enlarged for `farblock resize`, and filled before a client comes.
  const bool enlarged = stamp.size_bytes > record_.stamp.size_bytes;
  if (changed < in_use_since_.load()) {
    sample_last_writes();
  } else if ((!touched && !enlarged) || detector_.content_differs(record_.last_writes)) {
    return fail_volume("written", false);
  }
  if (!touched) events_.start();
  record_.stamp = stamp;
  save(record_.phase);
}

// A device counts a write only when it leaves the page cache. So the count is checked only if a
// client's flush has emptied that cache of what was written before the client came.
void FileWatch::check_sectors() {
  if ((flags_ & kIdle) == 0 || record_.saved_at < in_use_since_.load()) return;
  // It is 0 when sysfs could not be read.
  const std::uint64_t known = record_.stamp.sectors;
  if (known != 0 && detector_.take().sectors > known) fail_volume("written", false);
}

void FileWatch::sample_last_writes() {
  record_.last_writes = detector_.sample(writes_.last_offsets());
}

void FileWatch::fail_volume(const char* what, bool holds_data) {
  if (!holds_data) {
    admits_reads_ = false;
    if (mapped_ != nullptr) mapped_->stop_reading();
    save(StorageRecord::Phase::kChanged);
  }
  if ((flags_ & kFailed) != 0) return;
  const std::string remedy =
      holds_data ? "it can still be read, so save it with `farblock copy` before the daemon stops"
      : in_pool_
          ? "stop its clients and put it right; it is then served as a new volume"
          : fmt::format(
                "put it right and send the daemon SIGHUP, which makes it a new volume; "
                "or, if its content is as its clients left it, restart the daemon with ,id={:016x}",
                record_.identity);
  damage_ = {fmt::format("cannot serve {}: another process has {} it; {}", path_, what, remedy),
             holds_data};
  flags_ |= kFailed;
  log(sink_, LogLevel::kError, "{}", damage_.cause);
}

// A write is counted and then reads the flag; this sets the flag and then reads the count. So
// either the write shows here, or it waits for the mutex, and the stamp is exact.
bool FileWatch::go_idle(WriteState state) {
  if (!state || flags_ != 0) return false;
  flags_ = kIdle;
  if (write_state() != state) {
    flags_ = 0;
    return false;
  }
  if (file_.is_local()) events_.start();
  record_.stamp = detector_.take();
  // All volumes' ticks share a thread, so only a flush may wait for a read that bypasses the cache.
  if (file_.is_local() && !file_.info().io_outlives_process) sample_last_writes();
  save(StorageRecord::Phase::kIdle);
  return true;
}

void FileWatch::save(StorageRecord::Phase phase) {
  record_.phase = phase;
  record_.saved_at = wall_time();
  if (writer_) writer_->save_without_hanging(record_);
}

}  // namespace farblock::volume
