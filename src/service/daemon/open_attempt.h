// Opens a volume on a thread of its own, so that a volume that hangs blocks nothing else.
#pragma once

#include <memory>
#include <optional>
#include <stop_token>
#include <vector>

#include "os/clock.h"
#include "service/config/volume_settings.h"
#include "volume/volume.h"

namespace farblock::service {

using OpenResult = Result<std::shared_ptr<volume::Volume>>;

/// A file that an attempt has created.
struct CreatedFile {
  /// Removes it again, unless it has been written. Its volume must be closed.
  void remove() const;

  volume::Spec spec;
  volume::StateLocation location;
  std::uint64_t identity = 0;
  LogCallback sink;
};
using CreatedFiles = std::vector<CreatedFile>;

/// Copies share one attempt. It may be abandoned: a volume that nobody takes is closed again.
class OpenAttempt {
 public:
  OpenAttempt(VolumeSettings settings, std::string state_folder, const LogCallback& sink);

  [[nodiscard]] const VolumeSettings& settings() const;
  /// Starts another attempt at the same volume.
  [[nodiscard]] OpenAttempt restart(const LogCallback& sink) const;

  /// Waits for the result and returns it, once. Returns nothing at the deadline or on a stop.
  std::optional<OpenResult> take(TimePoint deadline, const std::stop_token& stop = {});

  /// Drops the result. If the attempt may still create a file, this first waits until `deadline`.
  void abandon(TimePoint deadline);
  /// The volume's file, if this attempt has ended and created it.
  [[nodiscard]] std::optional<CreatedFile> created_file() const;

  /// Whether threads of Ceph or of an attempt may still run after the volumes are closed. The
  /// destructors of static objects would make them crash at exit.
  static bool threads_may_remain();

 private:
  struct State;
  std::shared_ptr<State> state_;
};

void log_volume(const VolumeSettings& settings, const volume::Volume& volume,
                const LogCallback& sink);

}  // namespace farblock::service
