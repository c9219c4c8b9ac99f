// The requests of a stateless client: one that keeps nothing from one connection to the next, and
// whose automatic reconnect looks like its first connection. The target remembers for it.
//
// Such a client may have a session on each of several paths. It sends a request again on another
// path without waiting for the first copy to end, so only one of those sessions may write.
#pragma once

#include <cstdint>
#include <string>

namespace farblock::exports {

enum class Role : std::uint8_t {
  kActive,     ///< It writes, and has the claim unless the volume is shared.
  kStandby,    ///< It reads, until a TakeOverRequest makes it active.
  kProtected,  ///< It only ever reads.
};

/// The role that a new session gets.
struct Verdict {
  Role role = Role::kProtected;
  /// Of the claim that a standby may take over, that a cluster has granted, or that a superseded
  /// client has lost. Otherwise 0.
  std::uint64_t generation = 0;
  std::string why_protected;
};

/// In place of AttachRequest. It ends the client's earlier session on that path, and an active one
/// ends all of the client's other sessions. Errors: kNoResources; kBusy if a later connection has
/// attached on that path; others if the claim cannot be recorded or a cluster does not answer.
struct PathRequest {
  std::string initiator;  ///< As in AttachRequest.
  std::string path;       ///< Any text that is the same when the client reconnects.
  /// The name by which the client asked, if that can come to mean another volume. Otherwise empty.
  std::string alias;
};

struct PathAttached {
  std::uint64_t session = 0;
  Role role = Role::kProtected;
  std::string why_protected;  ///< With the remedy. The table has logged it.
  /// The alias meant another volume when this client last used it. See confirm_volume().
  bool expects_other_volume = false;
};

/// Makes a standby active, and gives PathAttached once no other session of the client can write.
/// The write that has asked for this may be an old one. So let the open queues write only once the
/// client has shown, after that answer, that it still uses them. After an error, end the
/// connection.
struct TakeOverRequest {};

/// In place of a drain and a detach, for a client that ends a session on purpose. It closes the
/// queues and flushes. The client's last session also releases the claim, and lets a superseded
/// client in again. It cannot fail: after a failed flush, the client's next flush fails.
struct LeaveRequest {};

}  // namespace farblock::exports
