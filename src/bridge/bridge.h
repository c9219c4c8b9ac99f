// The bridge: volumes, remote or local, offered to local programs and virtual machines.
#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "block/io_stats.h"
#include "farblock/fabric_memory.h"
#include "farblock/key.h"
#include "farblock/result.h"
#include "local/host.h"
#include "os/clock.h"
#include "os/socket/socket.h"
#include "os/thread/waiter.h"

namespace farblock::bridge {

inline constexpr std::size_t kMaxSerialBytes = 20;

struct DiskSettings {
  std::string socket;                  ///< Where the vhost-user-blk server listens.
  std::vector<std::string> addresses;  ///< Paths to one volume, tried in turn.
  std::optional<Key> key;
  os::SocketAccess access;  ///< Of the socket.
  /// Its clients see a read-only disk, and never ask for the claim.
  bool read_only = false;
  /// What the guest reads as the serial number. Empty: one that is made from the first address.
  std::string serial;
  /// How long requests wait for a target before they fail. Zero: without limit.
  std::chrono::milliseconds io_timeout{0};
  /// Takes the volume from its present writer, once each time that this is turned on.
  bool force = false;
  /// Nothing takes pages from the client's memory, as a balloon does, so a device may pin it.
  bool fixed_memory = false;
  /// Set for a local disk: its volume's name in the bridge's host. `addresses` then holds one text,
  /// which is only shown and makes the default serial number.
  std::string volume;

  bool operator==(const DiskSettings&) const = default;
};

struct Settings {
  std::vector<DiskSettings> disks;  ///< May be empty.
  /// One pinned worker for each. Empty: up to four unpinned workers.
  std::vector<unsigned> cpus;
  bool busy_poll = false;  ///< The workers never sleep.
  /// For connecting to a target, and for each control step.
  std::chrono::milliseconds control_timeout = std::chrono::seconds(5);
  /// How long a ring that is being stopped waits for its requests before they are failed.
  std::chrono::milliseconds stop_timeout = std::chrono::seconds(60);
  fabric::DomainOptions fabric;
  LogCallback log;
};

/// A disk is connected to its target only while it has a client, and briefly at its start.
enum class DiskState : std::uint8_t { kIdle, kConnecting, kConnected, kReconnecting, kFailed };
inline constexpr std::array<const char*, 5> kDiskStateNames = {"idle", "connecting", "connected",
                                                               "reconnecting", "failed"};

/// How data gets into and out of a client's memory. If regions differ, the last value counts.
enum class MemoryUse : std::uint8_t {
  kNone,      ///< No client has shared any.
  kDirect,    ///< The transport pins nothing.
  kOnDemand,  ///< The RDMA device pages it in.
  kPinned,    ///< See DiskSettings::fixed_memory.
  kCopied,    ///< Through the bridge's own buffers.
};
inline constexpr std::array<const char*, 5> kMemoryUseNames = {"", "direct", "on-demand", "pinned",
                                                               "copied"};

struct DiskStatus {
  std::string socket;
  std::string name;  ///< The name under which it attaches to the target.
  std::vector<std::string> addresses;
  DiskState state = DiskState::kIdle;
  std::string address_in_use;  ///< Empty unless it is connected.
  std::string error;           ///< Why it is not connected, if something went wrong.
  std::string client;          ///< Such as "process 4711"; empty if there is none.
  bool holds_claim = false;
  MemoryUse guest_memory = MemoryUse::kNone;
  std::uint64_t size_bytes = 0;  ///< As last seen; 0 if the volume never was.
  // These only rise while the disk exists.
  std::uint64_t reconnects = 0;
  block::IoCounts io;  ///< The client's requests, from the ring to the answer.
};

struct Status {
  std::vector<DiskStatus> disks;
  std::vector<os::PollCounts> workers;
};

/// It runs on threads of its own. Thread: one caller at a time, except for status().
class Bridge {
 public:
  /// Listens on every disk's socket, and installs the SIGBUS guard. A target need not be up yet:
  /// its disk's client then waits.
  /// Errors: kInvalidArgument for a wrong address or core; kBusy if a socket is in use.
  static Result<std::unique_ptr<Bridge>> start(const Settings& settings);

  /// Stops, if stop() was not called. It waits for a stalled target: after a stop() that failed,
  /// end the process without destroying the bridge.
  virtual ~Bridge() = default;

  /// Starts the host of the local disks' volumes, or returns the one that it has started. The host
  /// lives as long as the bridge. If `state_folder` is empty, no state outlives the process.
  virtual Result<local::Host*> start_host(const std::string& state_folder) = 0;

  // None of these three disturbs another disk.

  /// A local disk needs start_host() first. Errors: as for start(); nothing is then added.
  virtual Result<> add_disk(const DiskSettings& disk) = 0;
  /// Gives the disk of that socket new addresses and a new key for its next connect; its client
  /// notices nothing. They must lead to the same volume. Other settings apply from the next
  /// client on. Nothing changes if it fails.
  /// Errors: kNotFound; kInvalidArgument for a wrong address, or another transport, `volume` or
  /// `access`.
  virtual Result<> change_disk(const DiskSettings& disk) = 0;
  /// Like stop(), for one disk, whose client is disconnected. The disk is removed even on failure;
  /// its stop then continues in the background. Errors: kNotFound; those of stop().
  virtual Result<> remove_disk(const std::string& socket, Duration limit) = 0;

  /// Thread: any, at any time. It waits for no target and no client.
  [[nodiscard]] virtual Status status() const = 0;

  /// Removes the sockets, lets the requests under way finish, flushes and detaches. Then it
  /// stops the host.
  /// Errors: kTimedOut, naming the disks that had not finished within `limit`; a flush's error.
  virtual Result<> stop(Duration limit) = 0;
};

}  // namespace farblock::bridge
