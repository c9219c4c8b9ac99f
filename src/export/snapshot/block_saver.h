// Copy before write: saves a volume's units to a file before they change.
//
// A change waits only until its old blocks are in memory. If they are small and cached, the worker
// copies them itself; otherwise the *reading thread* does. The *storing thread* then writes them to
// the file. So a file that hangs holds changes up only when the memory is full, and the reading
// thread is free to notice that.
//
// Whoever reads units locks nothing. It then takes only those that are still not saved, since these
// cannot have changed.
#pragma once

#include <deque>
#include <functional>
#include <stop_token>
#include <thread>

#include "export/snapshot/reflinks.h"
#include "export/snapshot/saving_guard.h"
#include "export/snapshot/source.h"

namespace farblock::exports::snapshots {

/// Thread: any. Calls block unless they say that they do not.
class BlockSaver final : public SavingGuard, public std::enable_shared_from_this<BlockSaver> {
 public:
  struct Setup {
    std::uint64_t size_bytes = 0;
    int local_file = -1;       ///< See SourceCheck::local_file().
    std::size_t buffers = 0;   ///< Of kStepBytes each; two or more.
    Duration patience{};       ///< How long the file may take no data while a change waits.
    bool may_reflink = false;  ///< For large changes. Not together with save().
    std::function<void(const Error&)> on_failure{};  ///< Optional. Called on the storing thread.
  };

  /// `source` and `file` must outlive it.
  BlockSaver(ExportedVolume& source, CopyFile& file, Setup setup);

  /// Fixes the moment. Whatever the result, call stop().
  Result<> start(const std::stop_token& stop);
  /// Leaves the gate, and returns the final outcome().
  Result<> stop();

  /// Saves a range of whole units, of kStepBytes at most, on the caller's thread.
  Result<> save(Range range, SourceReader& reader);
  /// Says that the units that are not yet saved are zeros, or no longer needed. Does not block.
  void skip(Range range);

  /// As UnitSet::first_present(), of the saved units, and of those that are not zeros. Neither
  /// blocks.
  [[nodiscard]] Range first_saved(Range range) const;
  [[nodiscard]] Range first_saved_data(Range range) const;
  /// Waits until the file holds all of the range that is saved by now. Fails as outcome() does.
  Result<> await_stored(Range range);
  /// The processor time that storing the changes' old blocks has taken. Does not block.
  [[nodiscard]] Duration storing_time() const { return storing_time_; }

 private:
  // Saved units that the file does not have yet.
  struct Buffer {
    os::Mapping memory;
    std::size_t used_bytes = 0;
    std::vector<Range> pieces;  // One after the other in `memory`.
  };

  void save_without_waiting(Range units) override;
  void on_ended() override;
  [[nodiscard]] Bytes read_cached(Range units);
  void keep(Range range, Bytes data);
  void enqueue(std::uint64_t offset_bytes, Bytes data);

  void read_on_demand(SourceReader& reader);
  Result<> serve(std::vector<Demand> demands, SourceReader& reader);
  Result<Range> skip_or_reflink(Range demand);
  Result<bool> reflink_start_of(Range data);

  void store_until_ended();
  Buffer* next_to_store(std::unique_lock<std::mutex>& lock);
  Result<> store(const Buffer* buffer, DirtyLimit& dirty);

  const Setup setup_;
  const bool file_is_in_memory_;

  std::atomic<Duration> storing_time_{};

  // For the reading thread.
  DataFinder finder_;
  std::optional<Reflinker> reflinker_;

  // Guarded by `mutex_`.
  UnitSet saved_data_;
  Range being_reflinked_;
  std::vector<std::byte> cached_;  // For read_cached().
  std::vector<Buffer> buffers_;
  std::vector<Buffer*> free_;
  std::deque<Buffer*> queue_;  // To be stored, oldest first.
  bool storing_ = false;       // The first of `queue_` takes no more.
  std::uint64_t stored_buffers_ = 0;
  unsigned awaiting_store_ = 0;
  std::condition_variable queued_;
  std::condition_variable stored_;

  std::jthread reading_thread_;
  std::jthread storing_thread_;
};

}  // namespace farblock::exports::snapshots
