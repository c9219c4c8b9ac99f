// One configured volume of a daemon. Until the volume opens, a thread retries it.
#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <stop_token>
#include <thread>

#include "service/daemon/open_attempt.h"
#include "target/volume_host.h"

namespace farblock::service {

inline target::NamedVolume to_serve(const VolumeSettings& settings,
                                    std::shared_ptr<volume::Volume> volume) {
  return {.name = settings.name, .volume = std::move(volume), .limits = settings.spec.limits};
}

/// Thread: one at a time.
class VolumeSlot {
 public:
  /// For an open volume, which the host serves.
  VolumeSlot(VolumeSettings settings, const std::shared_ptr<volume::Volume>& volume)
      : settings_(std::move(settings)), open_(true), volume_(volume) {}
  /// For a pending volume: `attempt` is running, or has ended with `outcome`.
  VolumeSlot(const OpenAttempt& attempt, std::optional<OpenResult> outcome)
      : settings_(attempt.settings()),
        failed_to_open_(outcome.has_value()),
        attempt_(attempt),
        outcome_(std::move(outcome)) {}
  /// Stops retrying, without waiting for the running attempt.
  ~VolumeSlot() { stop_.request_stop(); }

  [[nodiscard]] const VolumeSettings& settings() const { return settings_; }
  [[nodiscard]] bool is_open() const { return open_; }

  /// Thread: any.
  [[nodiscard]] std::optional<volume::Volume::Damage> damage() const;
  /// Marks `status` if the volume has failed, which the host does not know. Thread: any.
  void mark_if_failed(exports::VolumeStatus& status) const;

  /// Retries a pending volume until it opens, and adds it to `host`, which must outlive the slot.
  Result<> start_retrying(target::VolumeHost& host, const LogCallback& sink);

 private:
  void retry(target::VolumeHost& host, const LogCallback& sink);
  Result<> add_to_host(const OpenResult& opened, target::VolumeHost& host, const LogCallback& sink);

  const VolumeSettings settings_;
  std::atomic<bool> open_ = false;
  std::atomic<bool> failed_to_open_ = false;
  mutable std::mutex mutex_;
  std::weak_ptr<volume::Volume> volume_;  // Guarded by `mutex_`.
  std::stop_source stop_;
  // Once the thread runs, only it uses these two.
  std::optional<OpenAttempt> attempt_;
  std::optional<OpenResult> outcome_;
  std::jthread thread_;
};

}  // namespace farblock::service
