// The target: serves volumes to initiators, on any number of listeners.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "farblock/fabric_memory.h"
#include "farblock/result.h"
#include "os/clock.h"
#include "os/units.h"
#include "volume/volume.h"

namespace farblock::target {

struct NamedVolume {
  std::string name;
  std::shared_ptr<volume::Volume> volume;
};

struct Settings {
  std::vector<std::string> listen;  ///< Fabric addresses.
  std::vector<NamedVolume> volumes;
  /// One pinned worker for each. Empty: up to four unpinned workers.
  std::vector<unsigned> cpus;
  /// If its log callback is empty, `log` is used.
  fabric::DomainOptions fabric;
  /// Where generations and counts of failed syncs outlive the process. Empty: they do not.
  std::string state_folder;
  /// For all data on its way between a link and a volume; at least 16 MiB for each worker is used.
  std::uint64_t staging_bytes = 64 * kMiB;
  /// For an initiator to introduce itself and to attach.
  std::chrono::milliseconds control_timeout = std::chrono::seconds(5);
  /// A session, and its claim, end when its initiator has been silent for this long.
  std::chrono::milliseconds silence_timeout = std::chrono::seconds(30);
  LogCallback log;
};

/// Thread: one at a time; every call blocks.
class Target {
 public:
  /// Returns once it serves.
  static Result<std::unique_ptr<Target>> start(Settings settings);
  /// Calls stop() if that has not been done, and then waits for the volumes' I/O without limit. A
  /// process that must not wait exits after a failed stop() without destroying the target.
  virtual ~Target() = default;

  /// One for each of Settings::listen, with the port that was chosen if 0 was asked for.
  [[nodiscard]] virtual const std::vector<std::string>& addresses() const = 0;
  [[nodiscard]] virtual std::size_t worker_count() const = 0;

  /// Stops listening, finishes the requests that have arrived, ends every session and flushes every
  /// volume, all within `timeout`.
  /// Errors: kTimedOut if a peer or a volume held that up; a failed flush's own error.
  virtual Result<> stop(Duration timeout) = 0;
};

}  // namespace farblock::target
