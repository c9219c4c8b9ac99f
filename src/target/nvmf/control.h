// What the workers and the control thread tell each other about NVMe connections.
//
// A connection carries one queue. A worker executes the NVM commands of an I/O queue itself, and
// passes every other command to the control thread.
#pragma once

#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "export/exported_volume.h"
#include "export/session.h"
#include "os/clock.h"
#include "os/socket/socket.h"
#include "protocol/nvme/reply.h"
#include "target/access_config.h"
#include "target/nvmf/address.h"

namespace farblock::target::nvmf {

using exports::ConnectionId;
class SwapGuard;

/// A listener, in NVMe's word.
struct Port {
  std::uint16_t id = 0;  ///< Counts from 1.
  TransportType transport = TransportType::kTcp;
  os::IpAddress address;  ///< As it is bound, so it may be a wildcard.
};

struct ConnectionInfo {
  std::uint16_t port_id = 0;
  TransportType transport = TransportType::kTcp;
  os::IpAddress local;  ///< The address that the host has reached.
  os::IpAddress peer;
  /// On a loopback port, why the peer does not count as our user or root. Otherwise empty.
  std::string other_user;
};

/// What a TLS handshake has proved: that the host has the PSK of this key for these two names.
struct TlsPeer {
  NamedKey key;
  std::string host_nqn;
  std::string subsystem_nqn;
};

/// What becomes of an I/O queue's commands other than reads.
enum class WriteAccess : std::uint8_t {
  kGranted,
  kProtected,  ///< Those that would change the volume fail.
  kStandby,    ///< They wait, while the queue asks with Control::on_write_wanted().
};

struct IoGrant {
  exports::QueueGrant queue;  ///< It is `writable` just if `access` is kGranted.
  std::uint32_t entries = 0;
  WriteAccess access = WriteAccess::kProtected;
  std::shared_ptr<SwapGuard> guard;  ///< If there is one, ask it before a command is executed.
};

/// The control thread's side. Thread: its tables'. Call ControlPlane::advance() after each event.
class Control {
 public:
  /// No method may call the control before it returns. A worker acts on them in the order given,
  /// and ignores those for a connection that is closing.
  class Effects {
   public:
    /// Answers a command from on_command().
    virtual void complete(ConnectionId id, const nvme::Command& command, nvme::Reply reply) = 0;
    /// Counts the connection against that key's limit, and closes it if that is exceeded.
    virtual void count_under_key(ConnectionId id, const std::string& key_name) = 0;
    /// Has the worker execute NVM commands from now on. The grant is in use until on_closed().
    virtual void start_io(ConnectionId id, IoGrant grant) = 0;
    /// Ends WriteAccess::kStandby.
    virtual void set_write_access(ConnectionId id, WriteAccess access) = 0;
    /// Fences the queue. Completions that the transport has taken are still sent, if that needs no
    /// waiting.
    virtual void close(ConnectionId id) = 0;
    virtual void count_refusal(Errc cause) = 0;

   protected:
    ~Effects() = default;
  };

  virtual ~Control() = default;

  virtual void add_port(const Port& port) = 0;
  /// Call it together with SessionTable::set_acl().
  virtual void set_access(const AccessConfig& access) = 0;
  /// Call it after each SessionTable::advance(). Returns when both must be called again, which is
  /// `now` if it may have given the table work.
  virtual TimePoint advance(TimePoint now) = 0;

  [[nodiscard]] virtual const std::vector<Port>& ports() const = 0;
  /// Empty if a configured volume is not open, if another one has its NQN, or before the first
  /// port.
  [[nodiscard]] virtual std::string nqn_of(const std::string& volume) const = 0;
  /// The admin queues of the controllers that have a queue whose last proof was of this key.
  [[nodiscard]] virtual std::set<ConnectionId> users_of(const Key& key) const = 0;

  /// The first event of a connection. On TCP it comes before any byte is read.
  virtual void on_connected(ConnectionId id, const ConnectionInfo& info) = 0;
  /// Only with TLS, before the first command.
  virtual void on_secured(ConnectionId id, const TlsPeer& peer) = 0;
  /// `data` is all that the host has sent with it. A connection has at most
  /// nvme::kMaxQueueEntries unanswered commands. After start_io(), only fabrics commands come here.
  virtual void on_command(ConnectionId id, const nvme::Command& command, Bytes data) = 0;
  /// At most once. Answer with set_write_access() or close().
  virtual void on_write_wanted(ConnectionId id) = 0;
  /// The last event. Nothing of the connection can touch the volume any more.
  virtual void on_closed(ConnectionId id, const std::string& cause) = 0;
};

}  // namespace farblock::target::nvmf
