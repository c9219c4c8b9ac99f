// Opening volumes, each on a thread of its own, so that one that hangs holds up nothing else.
#pragma once

#include <memory>
#include <optional>
#include <stop_token>

#include "os/clock.h"
#include "service/config/volume_settings.h"
#include "volume/volume.h"

namespace farblock::service {

using Opened = Result<std::shared_ptr<volume::Volume>>;

/// One attempt. Nobody has to wait for it: a volume that nobody takes is closed again.
class VolumeOpening {
 public:
  VolumeOpening(VolumeSettings settings, std::string state_folder, const LogCallback& sink);

  [[nodiscard]] const VolumeSettings& settings() const;
  /// Starts another attempt at the same volume.
  [[nodiscard]] VolumeOpening again(const LogCallback& sink) const;

  /// Hands the outcome over, once. Nothing if the deadline or a stop comes first.
  std::optional<Opened> take(TimePoint deadline, const std::stop_token& stop = {});

  /// Removes the volume's file, if this attempt made it and has ended.
  void undo() const;

  /// Whether a library's threads, or ours, may outlive the volumes. They would not survive the
  /// destructors that run at exit.
  static bool threads_may_linger();

 private:
  struct State;
  std::shared_ptr<State> state_;
};

/// Says what is served.
void log_volume(const VolumeSettings& settings, const volume::Volume& volume,
                const LogCallback& sink);

}  // namespace farblock::service
