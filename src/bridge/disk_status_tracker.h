// A disk's current settings, status and counters, which last from client to client.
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
class DiskStatusTracker {
 public:
  /// `host` is null unless the disk is local.
  DiskStatusTracker(DiskSettings settings, std::string name, std::size_t workers, os::EventFd event,
                    local::Host* host)
      : settings_(std::move(settings)),
        name_(std::move(name)),
        host_(host),
        stats_(workers),
        event_fd_(std::move(event)) {}

  /// Starts a session that waits for its target, on the present addresses and with the present key.
  /// The tracker reports on the session until its last pointer is gone, and must outlive it.
  /// Host::open_session() describes `client_socket`.
  Result<std::shared_ptr<initiator::Session>> start_session(DiskOptions options,
                                                            int client_socket = -1);
  [[nodiscard]] bool is_local() const { return host_ != nullptr; }
  Result<> change(const DiskSettings& settings);
  /// Returns the settings for a new client, and applies them to `options`. It sets `force` only if
  /// that setting has changed, so that a takeover which has been made is not made again.
  DiskSettings settings_for_client(DiskOptions& options);
  void set_client(std::string name);
  /// The value lasts until the next set_client().
  void set_memory_use(MemoryUse use);
  [[nodiscard]] DiskStatus status() const;

  /// The session and the workers signal this to wake the disk's thread.
  [[nodiscard]] const os::EventFd& event_fd() const { return event_fd_; }
  /// Only the given worker may write to these counters.
  block::IoStats& stats(std::size_t worker) { return stats_[worker]; }
  /// The number of successful reads, over all clients so far.
  [[nodiscard]] std::uint64_t reads() const;
  /// Notes a request's failure. Returns true, to have it logged, unless its cause was seen lately.
  bool first_failure_of_its_kind(Errc cause);

 private:
  void record_session_end(const initiator::Session& session);
  void redirect_session() const;

  mutable std::mutex mutex_;
  DiskSettings settings_;
  const std::string name_;
  local::Host* const host_;
  bool force_changed_ = true;
  initiator::Session* session_ = nullptr;
  std::string client_;
  MemoryUse memory_use_ = MemoryUse::kNone;
  // What the sessions that have ended left behind.
  initiator::LastKnownPath last_path_;
  std::uint64_t size_bytes_ = 0;
  std::uint64_t reconnects_ = 0;
  std::string refusal_;
  std::string last_problem_;

  std::vector<block::IoStats> stats_;
  std::array<std::atomic<TimePoint>, block::kErrorCauses> last_failures_{};
  os::EventFd event_fd_;
};

}  // namespace farblock::bridge
