// Watches a file while it is served: notices that someone has deleted, replaced, shortened or
// overwritten it, and keeps its record such that the next target can tell the same after a kill.
//
// Another's write can be told from ours only while we have none. So the watch is either *idle*, and
// knows the file's exact stamp, or *writing*. A flush or a quiet second makes it idle, and the next
// write first has it compare the stamp and save the record. That is done only a few times a second;
// all other writes just count themselves.
#pragma once

#include <array>
#include <atomic>
#include <mutex>
#include <optional>

#include "os/bytes.h"
#include "volume/file/file_events.h"
#include "volume/file/mapped_file.h"
#include "volume/identity/recognition.h"
#include "volume/ticker.h"

namespace farblock::volume {

/// Thread: any. A call may block unless it says that it does not.
class FileWatch {
 public:
  /// `file` and `mapped`, which may be null, must outlive it.
  FileWatch(const File& file, MappedFile* mapped, const std::string& path, Recognition recognition,
            LogCallback sink);
  /// No request may be left. Saves the record for the next target.
  ~FileWatch();
  Result<> start();

  /// Before anything that changes the file; end_write() follows, whatever the answer. False if
  /// admit_write() has to come first. Neither blocks.
  [[nodiscard]] bool begin_write(const Request& request) {
    const std::uint64_t before = writes_.fetch_add(kBegun + kInFlight);
    if (request.operation == block::Op::kWrite) {
      last_offsets_[before / kBegun % LastWrites::kCount].store(request.offset_bytes,
                                                                std::memory_order_relaxed);
    }
    return (before & (kIdle | kFailed)) == 0 && !ends_file(request);
  }
  void end_write() { writes_.fetch_sub(kInFlight); }
  /// False if the volume has failed. Cheap where begin_write() gave true.
  [[nodiscard]] bool admit_write(const Request& request);
  /// Between admit_write() and end_write() of the write that has lengthened the file.
  void note_growth(std::uint64_t size_bytes) { length_bytes_ = size_bytes; }
  [[nodiscard]] std::uint64_t length_bytes() const { return length_bytes_; }

  /// Does not block.
  [[nodiscard]] bool admits_reads() const { return admits_reads_.load(std::memory_order_relaxed); }

  /// Take it before a sync, for confirm_sync(). Does not block.
  [[nodiscard]] std::uint64_t mark() const { return writes_ & ~(kIdle | kFailed); }
  /// After a sync that succeeded. False if the volume has failed, so that it stored nothing.
  [[nodiscard]] bool confirm_sync(std::uint64_t mark);
  /// For a file in RAM: true if confirm_sync() can be left out. Does not block.
  [[nodiscard]] bool confirm_quickly() const;

  /// See Volume. None blocks for long.
  void set_in_use(bool in_use);
  [[nodiscard]] std::optional<Volume::Damage> damage() const;
  [[nodiscard]] std::uint64_t outside_changes() const;

 private:
  // The parts of `writes_`.
  static constexpr std::uint64_t kIdle = 1;
  static constexpr std::uint64_t kFailed = 2;
  static constexpr std::uint64_t kInFlight = 4;
  static constexpr std::uint64_t kBegun = std::uint64_t{1} << 24;
  static constexpr std::uint64_t kInFlightMask = kBegun - kInFlight;

  // Such a write would give a file that was cut short its length back.
  [[nodiscard]] bool ends_file(const Request& request) const {
    return request.offset_bytes + request.length_bytes >=
           length_bytes_.load(std::memory_order_relaxed);
  }
  [[nodiscard]] bool may_go_idle_at_flush() const;

  // These hold `mutex_`.
  void tick();
  bool check();
  void check_name(const struct statx& status);
  void check_content(const struct statx& status);
  void check_sectors();
  void sample_last_writes();
  void fail_volume(const char* what, bool holds_data);
  bool go_idle(std::uint64_t mark);
  void save(StorageRecord::Phase phase);

  const File& file_;
  MappedFile* const mapped_;
  const Stamper stamper_;
  const std::string path_;
  const std::string real_path_;  // Empty if its name is not watched.
  const LogCallback sink_;
  std::atomic<std::uint64_t> length_bytes_;  // The least that the file must have.
  std::atomic<bool> admits_reads_{true};
  std::atomic<Duration> in_use_since_{Duration::max()};  // See wall_time().
  std::atomic<TimePoint> idle_budget_used_until_{};

  alignas(kFalseSharingBytes) std::atomic<std::uint64_t> writes_;
  std::array<std::atomic<std::uint64_t>, LastWrites::kCount> last_offsets_;

  alignas(kFalseSharingBytes) std::mutex mutex_;
  StorageRecord record_;
  std::optional<RecordWriter> writer_;
  FileEvents events_;      // Started while a local file is idle.
  Duration last_ctime_{};  // As check_content() last saw it.
  std::optional<std::uint64_t> synced_mark_;
  std::uint64_t ticked_mark_ = 0;
  Volume::Damage damage_;  // Written once, before kFailed is set.
  std::unique_ptr<Ticker> ticker_;
};

}  // namespace farblock::volume
