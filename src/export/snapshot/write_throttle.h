// Keeps a file's dirty pages few, so that a reflink, which writes them back under a lock, is quick.
#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <stop_token>
#include <thread>
#include <unordered_set>

#include "export/exported_volume.h"
#include "os/clock.h"

namespace farblock::exports::snapshots {

/// It admits a few hundred changes for each write-back of the file. If a write-back is slow, it
/// admits those that wait from time to time, so that no change waits long. Thread: any.
class WriteThrottle final : public ChangeGuard, public std::enable_shared_from_this<WriteThrottle> {
 public:
  /// `source` must outlive it.
  explicit WriteThrottle(ExportedVolume& source) : source_(source) {}

  /// Starts to throttle, and writes all of the file back. `neighbour_fd` is an empty file on the
  /// same filesystem. Blocks. Whatever the result, call stop().
  Result<> clean(int neighbour_fd, const std::stop_token& stop);
  /// Says that what was admitted so far is on its way to the disk. Does not block.
  void renew();
  /// May be repeated. Blocks.
  void stop();

  bool admits(std::uint64_t offset_bytes, std::uint64_t length_bytes) override;

 private:
  void grant(std::uint64_t budget_bytes);
  void grant_when_late();

  ExportedVolume& source_;
  std::mutex mutex_;
  std::condition_variable stopping_;
  bool stopped_ = false;
  std::uint64_t budget_bytes_ = 0;
  // The offsets of changes since the last grant. One that asks again is not charged again.
  std::unordered_set<std::uint64_t> admitted_;
  std::unordered_set<std::uint64_t> refused_;
  std::uint64_t refused_bytes_ = 0;
  TimePoint renewed_at_;
  TimePoint granted_at_;
  std::jthread timer_;
};

}  // namespace farblock::exports::snapshots
