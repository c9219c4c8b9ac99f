// Whatever serves open volumes: a target, or a bridge that has local disks.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "export/volume_status.h"
#include "farblock/result.h"
#include "os/clock.h"
#include "os/thread/waiter.h"
#include "volume/volume.h"

namespace farblock::target {

struct NamedVolume {
  std::string name;
  /// Null reserves the name of a volume that is still being opened. Clients that may use it are
  /// told to try again until it is added.
  std::shared_ptr<volume::Volume> volume;
  std::string why_not_open;  ///< Optional, for those clients. Adding null again replaces it.
  block::Limits limits;
};

struct WorkerStatus {
  unsigned queues = 0;
  os::PollCounts polls;
};

struct PoolStatus {
  /// A command that is running.
  struct Job {
    std::string command;  ///< "create", "snapshot" or "delete".
    std::string volume;
    std::string source;
    std::uint64_t done_bytes = 0;
    std::uint64_t total_bytes = 0;
  };

  std::string name;   ///< Such as "dir:/srv/volumes".
  std::string cause;  ///< If it is not empty, why the pool cannot be read.
  std::optional<std::uint64_t> used_bytes;
  std::optional<std::uint64_t> free_bytes;
  std::vector<Job> jobs;
};

/// One of several keys of one name.
struct KeyStatus {
  struct User {
    std::string initiator;
    std::string peer;
    std::string volume;
  };

  std::string name;
  std::string file;
  bool is_old = false;
  std::vector<User> users;  ///< One for each session.
};

struct Status {
  std::vector<exports::VolumeStatus> volumes;  ///< By name.
  std::vector<WorkerStatus> workers;
  std::uint64_t connections = 0;  ///< Control connections and queues, at present.
  /// By Errc: connections and control steps that were refused since the start.
  std::array<std::uint64_t, block::kErrorCauses> refusals{};
  std::optional<PoolStatus> pool;
  std::vector<KeyStatus> rotating_keys;
};

/// Thread: any. Every call blocks; those that change something take turns, and one that fails
/// with kInvalidArgument has changed nothing. Sessions that a change does not concern go on.
class VolumeHost {
 public:
  virtual ~VolumeHost() = default;

  /// Errors: kInvalidArgument for a bad name or one that is served; those of reading its state.
  virtual Result<> add_volume(NamedVolume volume) = 0;
  /// Ends its sessions, flushes it and closes it, so that it can be opened again.
  /// Errors: kNotFound; kTimedOut if its I/O is stuck, and a failed flush's own error: after both
  ///   it is removed all the same, and closed as soon as possible.
  virtual Result<> remove_volume(const std::string& name, Duration timeout) = 0;
  /// They apply to running clients too. Does nothing if no such volume is open.
  virtual void set_limits(const std::string& name, block::Limits limits) = 0;

  /// Waits for no other call, volume or peer.
  [[nodiscard]] virtual Status status() = 0;
};

}  // namespace farblock::target
