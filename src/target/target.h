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
#include "os/socket/socket.h"
#include "os/text/units.h"
#include "target/access_config.h"
#include "target/volume_host.h"

namespace farblock::target {

class PoolService;

/// A queue counts as a connection. The limits per key apply only if the keys have several names.
struct ConnectionLimits {
  std::uint32_t connections = 16384;
  std::uint32_t connections_per_key = 8192;
  std::uint32_t sessions = 4096;
  std::uint32_t sessions_per_key = 2048;
};

struct Settings {
  std::vector<std::string> listen;  ///< Fabric addresses, and those of nvmf::Address.
  std::vector<NamedVolume> volumes;
  AccessConfig access;
  os::SocketAccess sockets;  ///< Of `shm` listeners.
  ConnectionLimits limits;
  /// One pinned worker for each. Empty: up to four unpinned workers.
  std::vector<unsigned> cpus;
  bool busy_poll = false;  ///< The workers never sleep.
  /// If its log callback is empty, `log` is used.
  fabric::DomainOptions fabric;
  /// Where generations and counts of failed syncs outlive the process. Empty: they do not.
  std::string state_folder;
  /// For all data on its way between a link and a volume; at least 16 MiB for each worker is used.
  std::uint64_t staging_bytes = 64 * kMiB;
  /// How long an initiator has for its handshake, and then for its attach.
  std::chrono::milliseconds control_timeout = std::chrono::seconds(5);
  /// A session, and its claim, end when its initiator has been silent for this long.
  std::chrono::milliseconds silence_timeout = std::chrono::seconds(30);
  LogCallback log;
  std::shared_ptr<PoolService> pool;  ///< Optional. The target starts and stops it.
};

/// Thread: any. Every call blocks.
class Target : public VolumeHost {
 public:
  /// Returns once it serves.
  static Result<std::unique_ptr<Target>> start(Settings settings);
  /// Calls stop() if that has not been done, and then waits for the volumes' I/O without limit. A
  /// process that must not wait exits after a failed stop() without destroying the target.
  ~Target() override = default;

  /// One for each of Settings::listen, with the port that was chosen if 0 was asked for.
  [[nodiscard]] virtual const std::vector<std::string>& addresses() const = 0;
  [[nodiscard]] virtual std::size_t worker_count() const = 0;
  /// The name under which NVMe hosts find a volume. Empty if they cannot.
  [[nodiscard]] virtual std::string nqn_of(const std::string& volume) = 0;

  /// Ends the sessions whose key or right is gone. Check it first with check(access, volumes).
  /// Errors: those of check(access); kInvalidArgument if a target with keys would have none.
  virtual Result<> set_access(AccessConfig access) = 0;

  /// Stops listening, finishes the requests that have arrived, ends every session and flushes every
  /// volume, all within `timeout`.
  /// Errors: kTimedOut if a peer or a volume held that up; a failed flush's own error.
  virtual Result<> stop(Duration timeout) = 0;
};

}  // namespace farblock::target
