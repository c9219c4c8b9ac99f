// The bridge: remote volumes offered to local programs and virtual machines.
#pragma once

#include <chrono>
#include <memory>
#include <string>
#include <vector>

#include "farblock/fabric_memory.h"
#include "farblock/result.h"
#include "os/clock.h"

namespace farblock::bridge {

struct DiskSettings {
  std::string socket;                  ///< Where the vhost-user-blk server listens.
  std::vector<std::string> addresses;  ///< Paths to one volume, tried in turn.
};

struct Settings {
  std::vector<DiskSettings> disks;
  /// One pinned worker for each. Empty: up to four unpinned workers.
  std::vector<unsigned> cpus;
  /// For connecting to a target, and for each control step.
  std::chrono::milliseconds control_timeout = std::chrono::seconds(5);
  /// How long requests wait for a target before they fail. Zero: without limit.
  std::chrono::milliseconds io_timeout{0};
  /// How long a ring that is being stopped waits for its requests before they are failed.
  std::chrono::milliseconds stop_timeout = std::chrono::seconds(60);
  /// Each disk takes its volume from the present writer, once.
  bool force = false;
  fabric::DomainOptions fabric;
  LogCallback log;
};

/// Thread: one at a time. It runs on threads of its own.
class Bridge {
 public:
  /// Listens on every disk's socket, and installs the SIGBUS guard. A target need not be up yet:
  /// its disk's client then waits.
  /// Errors: kInvalidArgument for a wrong address or core; kBusy if a socket is in use.
  static Result<std::unique_ptr<Bridge>> start(const Settings& settings);

  /// Stops, if stop() was not called. It waits for a stuck target: after a stop() that failed,
  /// end the process without destroying the bridge.
  virtual ~Bridge() = default;

  /// Removes the sockets, lets the requests under way finish, flushes and detaches.
  /// Errors: kTimedOut, naming the disks that had not finished within `limit`; a flush's error.
  virtual Result<> stop(Duration limit) = 0;
};

}  // namespace farblock::bridge
