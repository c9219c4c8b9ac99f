// Detects that another process has deleted, replaced, shortened or overwritten a served file, and
// keeps the file's record up to date, so that the next target can detect the same after a crash.
//
// Another process's write can be told from ours only while we are not writing. So the watch is
// either *idle*, and knows the file's exact stamp, or *writing*. A flush or a second without writes
// makes it idle. The next write then has to compare the stamp and save the record first. That
// happens only a few times a second; all other writes just update a counter.
#pragma once

#include <array>
#include <atomic>
#include <mutex>
#include <optional>

#include "os/bytes.h"
#include "volume/file/file_events.h"
#include "volume/file/mapped_file.h"
#include "volume/file/periodic_task.h"
#include "volume/identity/resolver.h"

namespace farblock::volume {

/// Thread: any. A call may block unless it says that it does not.
class FileWatch {
 public:
  /// `file` and `mapped`, which may be null, must outlive it.
  FileWatch(const File& file, MappedFile* mapped, const std::string& path,
            ResolvedIdentity resolved, LogCallback sink);
  /// No request may be left. Saves the record for the next target.
  ~FileWatch();
  Result<> start();

  /// Call it before any change to the file, and end_write() afterwards, whatever the result.
  /// Neither blocks. If it returns false, call admit_write() before the change.
  [[nodiscard]] bool begin_write(const Request& request) {
    const std::uint64_t before = writes_.fetch_add(kBegun + kInFlight);
    if (request.operation == block::Op::kWrite) {
      last_offsets_[before / kBegun % LastWrites::kCount].store(request.offset_bytes,
                                                                std::memory_order_relaxed);
    }
    return (before & (kIdle | kFailed)) == 0 && !ends_file(request);
  }
  void end_write() { writes_.fetch_sub(kInFlight); }
  /// Returns false if the volume has failed. It is cheap if begin_write() returned true.
  [[nodiscard]] bool admit_write(const Request& request);
  /// Call it between admit_write() and end_write() of the change that lengthened the file.
  void note_growth(std::uint64_t size_bytes) { length_bytes_ = size_bytes; }
  [[nodiscard]] std::uint64_t length_bytes() const { return length_bytes_; }

  /// Does not block.
  [[nodiscard]] bool admits_reads() const { return admits_reads_.load(std::memory_order_relaxed); }

  /// Read it before a sync, and pass it to confirm_sync(). Does not block.
  [[nodiscard]] std::uint64_t write_state() const { return writes_ & ~(kIdle | kFailed); }
  /// Call it after a successful sync. Returns false if the volume has failed, which voids the sync.
  [[nodiscard]] bool confirm_sync(std::uint64_t state);
  /// For a file in RAM: true if confirm_sync() can be skipped. Does not block.
  [[nodiscard]] bool confirm_quickly() const;

  /// See Volume. None blocks for long.
  void set_in_use(bool in_use);
  [[nodiscard]] std::optional<Volume::Damage> damage() const;
  [[nodiscard]] std::uint64_t outside_changes() const;

 private:
  // The fields of `writes_`: two flags, the writes in flight, and the writes begun.
  static constexpr std::uint64_t kIdle = 1;
  static constexpr std::uint64_t kFailed = 2;
  static constexpr std::uint64_t kInFlight = 4;
  static constexpr std::uint64_t kBegun = std::uint64_t{1} << 24;
  static constexpr std::uint64_t kInFlightMask = kBegun - kInFlight;

  // Such a write would restore the length of a truncated file, and so hide the truncation.
  [[nodiscard]] bool ends_file(const Request& request) const {
    return request.offset_bytes + request.length_bytes >=
           length_bytes_.load(std::memory_order_relaxed);
  }
  [[nodiscard]] bool may_go_idle_at_flush() const;

  // The caller of these holds `mutex_`.
  void tick();
  bool check();
  void check_name(const struct statx& status);
  void check_content(const struct statx& status);
  void check_sectors();
  void sample_last_writes();
  void fail_volume(const char* what, bool holds_data);
  bool go_idle(std::uint64_t state);
  void save(StorageRecord::Phase phase);

  const File& file_;
  MappedFile* const mapped_;
  const ChangeDetector detector_{file_};
  const std::string path_;
  const std::string real_path_;  // Empty if its name is not watched.
  const LogCallback sink_;
  std::atomic<std::uint64_t> length_bytes_;  // The file must be at least this long.
  std::atomic<bool> admits_reads_{true};
  std::atomic<Duration> in_use_since_{Duration::max()};  // See wall_time().
  std::atomic<TimePoint> idle_budget_used_until_{};

  alignas(kFalseSharingBytes) std::atomic<std::uint64_t> writes_;
  std::array<std::atomic<std::uint64_t>, LastWrites::kCount> last_offsets_;

  alignas(kFalseSharingBytes) std::mutex mutex_;
  StorageRecord record_;
  std::optional<RecordWriter> writer_;
  FileEvents events_{file_.fd()};  // Started while a local file is idle.
  Duration last_ctime_{};          // As check_content() last saw it.
  std::optional<std::uint64_t> synced_state_;
  std::uint64_t ticked_state_ = 0;
  Volume::Damage damage_;  // Written once, before kFailed is set.
  PeriodicTask periodic_check_;
};

}  // namespace farblock::volume
