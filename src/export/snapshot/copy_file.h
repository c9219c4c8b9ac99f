// The file that receives a snapshot's blocks, at the offsets that they have in the volume.
#pragma once

#include <atomic>
#include <deque>
#include <mutex>
#include <optional>
#include <string>

#include "export/snapshot/range.h"
#include "export/snapshot/space_loan.h"
#include "farblock/result.h"
#include "os/bytes.h"

namespace farblock::exports::snapshots {

/// It leaves a reserve of its filesystem free for the volumes there: 1/32, up to 1 GiB. If one of
/// them runs out of space all the same, the file is emptied at once: see check_intact().
/// Thread: any. Every call may block unless it says that it does not.
class CopyFile {
 public:
  /// `fd` is for buffered writes, reads as zeros, and must outlive this. `place` is for messages,
  /// such as "the pool".
  CopyFile(int fd, std::string place);

  [[nodiscard]] int fd() const { return fd_; }
  /// What is free beyond the reserve. Returns nothing if the filesystem states no size.
  [[nodiscard]] std::optional<std::uint64_t> room_bytes() const;
  /// Errors: kNoSpace unless there is room for that much.
  [[nodiscard]] Result<> check_room(std::uint64_t wanted_bytes) const;
  /// Errors: kNoSpace from just before the file is emptied for a writer. So what was read from it
  /// is right if this succeeds afterwards. Does not block.
  [[nodiscard]] Result<> check_intact() const;
  /// Whether give_up() would free anything. Does not block.
  [[nodiscard]] bool holds_data() const { return loan_.holds_space(); }

  /// Skips zeros, so no range may be written twice with different data. Errors: kNoSpace; kIo.
  Result<> write(std::uint64_t offset_bytes, Bytes data);
  /// Makes the range share the blocks of the same range of `source_fd`.
  Result<> reflink(int source_fd, Range range);
  /// Frees all of its space. Later writes fail.
  void give_up();
  /// The file is complete, and no writer can take its space from now on. Errors: as check_intact().
  Result<> keep();

 private:
  [[nodiscard]] Error error_of(int number) const;

  const int fd_;
  const std::string place_;
  std::atomic<bool> recalled_{false};
  std::mutex mutex_;
  bool given_up_ = false;
  SpaceLoan loan_;  // Last, since it uses the others until it ends.
};

/// Has a file that is filled from start to end written to its disk as it goes. Left to the kernel,
/// the dirty pages would throttle all writers, and then delay their flushes. Thread: one.
class WriteBehind {
 public:
  explicit WriteBehind(int fd) : fd_(fd) {}

  /// Says that the range is complete, and so is all before it. Blocks while the disk is behind.
  Result<> pass(Range range);

 private:
  const int fd_;
  std::uint64_t passed_bytes_ = 0;
  Range in_flight_;
};

/// The same for scattered writes. These stay in the page cache up to a limit, since their
/// neighbours may follow, and a file that is soon deleted need never reach the disk. Thread: one.
class DirtyLimit {
 public:
  explicit DirtyLimit(int fd);

  /// Says that the range was written. May block.
  void note(Range range);

 private:
  const int fd_;
  const std::uint64_t limit_bytes_;
  std::uint64_t dirty_bytes_ = 0;
  std::deque<Range> dirty_;
};

}  // namespace farblock::exports::snapshots
