// Detects that another process has deleted, replaced, shortened or overwritten a served file, and
// keeps the file's record up to date, so that the next target can detect the same after a crash.
//
// Another process's write can be told from ours only while we are not writing. So the watch is
// either *idle*, and knows the file's exact stamp, or *writing*. A flush or a second without writes
// makes it idle. The next write then has to compare the stamp and save the record first. That
// happens only a few times a second; all other writes just update a counter.
#pragma once

#include <atomic>
#include <mutex>
#include <optional>

#include "os/bytes.h"
#include "volume/file/file_events.h"
#include "volume/file/mapped_file.h"
#include "volume/file/periodic_task.h"
#include "volume/file/write_tracker.h"
#include "volume/identity/resolver.h"

namespace farblock::volume {

/// Thread: any. A call may block unless it says that it does not.
class FileWatch {
 public:
  /// See WriteTracker::settled_count().
  using WriteState = std::optional<std::uint64_t>;

  /// `file` and `mapped`, which may be null, must outlive it.
  FileWatch(const File& file, MappedFile* mapped, const std::string& path,
            ResolvedIdentity resolved, LogCallback sink);
  /// No request may be left. Saves the record for the next target.
  ~FileWatch();
  Result<> start();

  /// For a worker, before it writes to the file. After true, call end_write() once the kernel has
  /// finished. After false, another thread has to make the write. Neither call blocks.
  [[nodiscard]] bool try_begin_write(const Request& request);
  void end_write() { writes_.of_this_worker().end(); }
  /// For other threads, before any change to the file. Returns false if the volume has failed.
  /// After true, call end_blocking_write() once the change has been tried.
  [[nodiscard]] bool begin_blocking_write(const Request& request);
  void end_blocking_write() { writes_.shared().end(); }
  /// Call it before end_blocking_write() of the change that lengthened the file.
  void note_growth(std::uint64_t size_bytes) { length_bytes_ = size_bytes; }
  [[nodiscard]] std::uint64_t length_bytes() const { return length_bytes_; }

  /// Does not block.
  [[nodiscard]] bool admits_reads() const { return admits_reads_.load(std::memory_order_relaxed); }

  /// Read it before a sync, and pass it to confirm_sync(). Does not block.
  [[nodiscard]] WriteState write_state() const { return writes_.settled_count(); }
  /// Call it after a successful sync. Returns false if the volume has failed, which voids the sync.
  [[nodiscard]] bool confirm_sync(WriteState state);
  /// For a file in RAM: true if confirm_sync() can be skipped. Does not block.
  [[nodiscard]] bool confirm_quickly() const;

  /// See Volume. None blocks for long.
  void set_in_use(bool in_use);
  [[nodiscard]] std::optional<Volume::Damage> damage() const;
  [[nodiscard]] std::uint64_t outside_changes() const;

 private:
  // The bits of `flags_`.
  static constexpr unsigned kIdle = 1;
  static constexpr unsigned kFailed = 2;

  [[nodiscard]] bool needs_check(const Request& request) const;
  [[nodiscard]] bool may_go_idle_at_flush() const;

  // The caller of these holds `mutex_`.
  bool admit_write();
  void tick();
  bool check();
  void check_name(const struct statx& status);
  void check_content(const struct statx& status);
  void check_sectors();
  void sample_last_writes();
  void fail_volume(const char* what, bool holds_data);
  bool go_idle(WriteState state);
  void save(StorageRecord::Phase phase);

  const File& file_;
  MappedFile* const mapped_;
  const ChangeDetector detector_{file_};
  const std::string path_;
  const std::string real_path_;  // Empty if its name is not watched.
  const LogCallback sink_;
  const bool in_pool_;
  std::atomic<std::uint64_t> length_bytes_;  // The file must be at least this long.
  std::atomic<bool> admits_reads_{true};
  std::atomic<Duration> in_use_since_{Duration::max()};  // See wall_time().
  std::atomic<TimePoint> idle_budget_used_until_{};
  std::atomic<unsigned> flags_;  // Changed only under `mutex_`.
  WriteTracker writes_;

  alignas(kFalseSharingBytes) std::mutex mutex_;
  StorageRecord record_;
  std::optional<RecordWriter> writer_;
  FileEvents events_{file_.fd()};  // Started while a local file is idle.
  Duration last_ctime_{};          // As check_content() last saw it.
  WriteState synced_state_;
  WriteState ticked_state_ = 0;
  Volume::Damage damage_;  // Written once, before kFailed is set.
  PeriodicTask periodic_check_;
};

}  // namespace farblock::volume
