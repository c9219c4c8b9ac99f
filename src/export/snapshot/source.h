// How a snapshot's threads read its source: the bytes, the holes, and whether it is still sound.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "export/snapshot/range.h"
#include "os/fd.h"
#include "os/memory/mapping.h"
#include "os/text/units.h"
#include "volume/io_channel.h"

namespace farblock::exports::snapshots {

/// The most that a snapshot reads or writes in one step. It is a multiple of every unit.
inline constexpr std::uint64_t kStepBytes = kMiB;

/// Thread: one at a time. Every call blocks. The volume must outlive it.
class SourceReader {
 public:
  static Result<SourceReader> create(volume::Volume& source);

  /// Reads the ranges all at once. They are whole blocks, and kStepBytes in all at most. The result
  /// holds one after the other, until the next call.
  Result<Bytes> read(std::span<const Range> ranges);
  Result<Bytes> read(Range range) { return read({&range, 1}); }
  Result<> flush();

 private:
  struct Read : volume::Request {
    iovec segment{};
  };

  SourceReader(volume::Volume& source, os::Mapping buffer,
               std::unique_ptr<volume::IoChannel> channel)
      : source_(&source), buffer_(std::move(buffer)), channel_(std::move(channel)) {}
  void await_all();

  volume::Volume* source_;
  os::Mapping buffer_;
  std::vector<Read> reads_;
  std::unique_ptr<volume::IoChannel> channel_;
};

/// Skips a volume's holes. It remembers answers, so what it says holds only for units that have not
/// changed since its first call. Thread: one at a time. It blocks.
class DataFinder {
 public:
  DataFinder(volume::Volume& source, std::uint64_t unit_bytes)
      : source_(source), unit_bytes_(unit_bytes) {}

  /// Returns whole units of `range` that may hold data; all before them is a hole. The result may
  /// be empty, but it ends after the start of `range`, which is whole units and not empty.
  Result<Range> first_data(Range range);

 private:
  volume::Volume& source_;
  const std::uint64_t unit_bytes_;
  std::uint64_t map_begin_bytes_ = 0;
  block::ExtentMap map_;
};

/// Whether the kernel has failed to write a page of the file back, in which case errno says why.
/// It says so once for each descriptor. Does not block.
bool has_failed_write_back(int fd);

/// Notices the events after which a source's unwritten blocks no longer hold what they did. Make it
/// before the moment, and ask it after reading. Thread: any. The volume must outlive it.
class SourceCheck {
 public:
  explicit SourceCheck(volume::Volume& source);
  SourceCheck(const SourceCheck&) = delete;
  /// May block.
  ~SourceCheck();

  /// Does not block. Errors: kIo.
  [[nodiscard]] Result<> check() const;
  /// Also examines the file at once, which the volume does only once a second. `was_written` is
  /// asked after that whether a client may have changed it. Blocks.
  [[nodiscard]] Result<> check_file(const std::function<bool()>& was_written) const;

  /// A descriptor for buffered reads, if the source is a file on a local filesystem. Or -1.
  [[nodiscard]] int local_file() const { return file_.get(); }

 private:
  struct FileState {
    std::uint64_t length_bytes = 0;
    Duration modified{};
  };

  [[nodiscard]] FileState file_state() const;
  [[nodiscard]] bool write_back_failed() const;

  volume::Volume& source_;
  const std::uint64_t failed_syncs_;
  const std::uint64_t outside_changes_;
  const os::Fd file_;
  const FileState first_state_;
  mutable std::atomic<bool> write_back_failed_{false};
};

}  // namespace farblock::exports::snapshots
