// What other threads may see and change of one disk, from client to client.
#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "bridge/bridge.h"
#include "initiator/session.h"
#include "os/fd.h"

namespace farblock::bridge {

/// Thread: any. No call waits for a target.
class DiskRecord {
 public:
  DiskRecord(DiskSettings settings, std::size_t workers, os::EventFd news)
      : settings_(std::move(settings)), tallies_(workers), news_(std::move(news)) {}

  /// Starts a session that waits for its target, on the present addresses and with the present key.
  /// The record follows it until the last copy of the pointer has gone, and must outlive it.
  Result<std::shared_ptr<initiator::Session>> start_session(DiskOptions options);
  /// See Bridge::change_disk.
  Result<> change(const DiskSettings& settings);
  /// Brings what a new client gets up to date with the settings. `force` is set only when its
  /// setting has changed, so that a takeover which has been made is not made again.
  void update(DiskOptions& options, std::string& serial);
  void set_client(std::string name);
  [[nodiscard]] bool has_fixed_memory() const;
  /// It holds until the next set_client().
  void set_memory_use(MemoryUse use);
  [[nodiscard]] DiskStatus status() const;

  /// Wakes the disk's thread, for its session and its workers.
  [[nodiscard]] const os::EventFd& news() const { return news_; }
  /// Only that worker counts in it.
  block::IoStats& tally(std::size_t worker) { return tallies_[worker]; }
  /// How many have succeeded, for all clients so far.
  [[nodiscard]] std::uint64_t reads() const;
  /// Notes a request's failure. Whether it is to be logged: its cause has not come up lately.
  bool first_failure_of_its_kind(Errc cause);

 private:
  void take_leave(const initiator::Session& session);

  mutable std::mutex mutex_;
  DiskSettings settings_;
  bool force_changed_ = true;
  initiator::Session* session_ = nullptr;
  std::string client_;
  MemoryUse memory_use_ = MemoryUse::kNone;
  // Of the sessions that are over.
  initiator::LastKnownPath last_path_;
  std::uint64_t size_bytes_ = 0;
  std::uint64_t reconnects_ = 0;
  std::string refusal_;
  std::string last_problem_;

  std::vector<block::IoStats> tallies_;
  std::array<std::atomic<TimePoint>, block::kErrorCauses> last_failures_{};
  os::EventFd news_;
};

}  // namespace farblock::bridge
