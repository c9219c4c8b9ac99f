// Serves volumes to the bridge in whose process it runs, by the same rules as a target.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "initiator/session.h"
#include "os/thread/loop.h"
#include "target/volume_host.h"

namespace farblock::local {

/// What a session attaches to.
struct Source {
  std::string volume;  ///< Its name in the host.
  std::string shown;   ///< Stands for an address in messages and in the session's status.
  /// The connection of the client whose memory the requests use, or -1. It must stay open while a
  /// queue of the session has joined a loop.
  int client_socket = -1;
};

/// It runs a target's control plane with no listener, and has no workers of its own. A volume's
/// name is any text of 1 to 255 bytes. Thread: any.
class Host : public target::VolumeHost {
 public:
  struct Settings {
    /// The threads that poll the sessions' queues. They must run until halt() has returned, and
    /// must have ended when the host is destroyed.
    std::vector<os::LoopThread*> workers;
    std::string state_folder;  ///< See target::Settings.
    std::chrono::milliseconds control_timeout = std::chrono::seconds(5);
    LogCallback log;
  };

  static Result<std::unique_ptr<Host>> start(const Settings& settings);

  /// Like initiator::open_session(). Each queue must join the loop of one of the workers before it
  /// is used, and then executes its requests there. So the blocking calls of a Disk do not work.
  /// The session must be destroyed before halt().
  virtual Result<std::shared_ptr<initiator::Session>> open_session(
      Source source, const DiskOptions& options, initiator::SessionOptions session_options) = 0;

  /// Grows the volume, tells its sessions, and returns the new size.
  /// Errors: those of Volume::grow(); kNotFound; kRefused if it is not open; kTimedOut.
  virtual Result<std::uint64_t> resize_volume(const std::string& name, std::uint64_t size_bytes,
                                              Duration timeout) = 0;

  /// Ends every session, saves the volumes' state and flushes them, all within `timeout`.
  /// Errors: kTimedOut if a volume held that up; a failed flush's own error.
  virtual Result<> stop(Duration timeout) = 0;
  /// Calls stop() if that has not been done, and then waits for the volumes' I/O without limit.
  /// Only the destructor may follow.
  virtual void halt() = 0;
};

}  // namespace farblock::local
