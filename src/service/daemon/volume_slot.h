// A volume that a target serves, or whose name it keeps while a thread tries to open it.
#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <stop_token>
#include <thread>

#include "service/daemon/volume_opening.h"
#include "target/target.h"

namespace farblock::service {

/// Thread: one at a time.
class VolumeSlot {
 public:
  explicit VolumeSlot(VolumeSettings settings) : settings_(std::move(settings)) {}
  /// Gives up trying, without waiting for the attempt under way.
  ~VolumeSlot() { stop_.request_stop(); }

  [[nodiscard]] const VolumeSettings& settings() const { return settings_; }
  [[nodiscard]] bool is_open() const { return open_; }

  /// It is open, and the target has it.
  void hold(const std::shared_ptr<volume::Volume>& volume);
  /// Thread: any.
  [[nodiscard]] std::optional<volume::Volume::Damage> damage() const;
  /// Has `status` say so if the volume has failed, which the target does not know. Thread: any.
  void amend(exports::VolumeStatus& status) const;

  /// It is not open: `attempt` is under way, or has ended with `outcome`.
  void postpone(VolumeOpening attempt, std::optional<Opened> outcome);

  /// If it was postponed, tries until it opens, and hands it to `target`, which must outlive this.
  Result<> keep_trying(target::Target& target, const LogCallback& sink);

 private:
  void retry(target::Target& target, const LogCallback& sink);
  Result<> hand_over(const Opened& opened, target::Target& target, const LogCallback& sink);

  const VolumeSettings settings_;
  std::atomic<bool> open_ = false;
  std::atomic<bool> failed_to_open_ = false;
  mutable std::mutex mutex_;
  std::weak_ptr<volume::Volume> volume_;  // Guarded by `mutex_`.
  std::stop_source stop_;
  // These two are the thread's, once it runs.
  std::optional<VolumeOpening> attempt_;
  std::optional<Opened> outcome_;
  std::jthread thread_;
};

}  // namespace farblock::service
