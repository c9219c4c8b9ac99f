// A session, and the plain requests and results with which every front end begins and ends one.
#pragma once

#include <compare>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "block/write_history.h"
#include "export/path.h"

namespace farblock::exports {

/// Each worker numbers its connections, control and queue alike, and uses no number twice.
struct ConnectionId {
  std::size_t worker = 0;
  std::uint64_t number = 0;

  // NOLINTNEXTLINE(modernize-use-nullptr): it objects to a 0 that the compiler writes.
  auto operator<=>(const ConnectionId&) const = default;
};

/// The other end of a connection. The front end has verified the key.
struct Peer {
  std::string address;
  std::string transport;
  std::string key_name;  ///< Empty without a key.
  /// A volume that the front end lets this peer write, whatever the keys' rights say. Or empty.
  std::string writer_of;
};

/// Writes that were not flushed can be lost only when one of these changes.
struct CacheEpoch {
  std::uint64_t boot = 0;
  std::uint64_t failed_syncs = 0;
};

/// What a client knows of its own past. The claim is granted only if that is still true.
struct AttachConditions {
  block::WriterNote note;
  std::uint64_t started_at = 0;  ///< The position from which its guest continues, or 0.
  block::WriteMark read_since;   ///< A new claim is refused if there was a write after this.
  bool migrated = false;         ///< Its guest has run on another host.
  std::string host;              ///< Only for messages.
};

struct AttachRequest {
  std::string initiator;         ///< 1 to 255 bytes, with no control character.
  std::uint64_t instance = 0;    ///< Tells apart initiators of one name.
  std::uint64_t generation = 0;  ///< Of the claim to resume; 0 asks for a new one.
  bool write = false;
  bool force = false;
  bool again = false;  ///< This instance has been attached before.
  std::optional<AttachConditions> conditions;
  bool snapshot = false;  ///< The session reads one moment of the volume. Not with `write`.

  /// A paused writer holds the claim and cannot write.
  [[nodiscard]] bool paused() const { return conditions && conditions->note.position != 0; }
};

/// The snapshot that a session reads.
struct Moment {
  std::uint64_t id =
      0;  ///< Never 0. A session that continues an earlier one's snapshot has its id.
  std::uint64_t size_bytes = 0;
  bool is_live = false;  ///< The volume is read-only, and stands for its own snapshot.
};

struct Attached {
  std::uint64_t session = 0;
  std::uint64_t generation = 0;  ///< 0 without a claim.
  CacheEpoch epoch;
  std::uint64_t record = 0;     ///< See History::record.
  std::uint32_t inherited = 0;  ///< The WriterNote::flags of the writer that this one continues.
  std::optional<Moment> moment;
};

struct DetachRequest {
  std::optional<block::WriterNote> note;
  bool keep_claim = false;  ///< The client attaches again at once.
};

struct ExportState;
class FlushLedger;
struct SessionView;

/// What only the session of a stateless client has.
struct SessionPath {
  std::string name;  ///< See PathRequest::path.
  Role role = Role::kProtected;
  std::uint64_t generation = 0;  ///< See Verdict, for a role other than kActive.
  std::string why_protected;
  std::string unconfirmed_alias;         ///< Set while the client expects another volume.
  std::shared_ptr<FlushLedger> flushes;  ///< Null if the client has nothing to lose.
};

/// It lasts until its connection has ended or detached, its queues and its snapshot have closed,
/// and its jobs have ended.
struct Session {
  std::uint64_t id = 0;
  std::uint64_t number = 0;  ///< Rises with each session.
  ExportState* state = nullptr;
  std::optional<ConnectionId> connection;
  std::uint64_t connection_serial = 0;  ///< Rises with each connection.
  Peer peer;
  std::string initiator;
  std::string holder;  ///< See holder_of().
  std::string whereabouts;
  std::uint64_t instance = 0;
  bool writable = false;         ///< False while it is paused.
  std::uint32_t inherited = 0;   ///< See Attached.
  std::uint64_t generation = 0;  ///< 0 without a claim.
  std::optional<SessionPath> path;
  std::uint32_t queues = 0;
  bool attached = false;   ///< The attach has been answered.
  bool open = true;        ///< Its queues may go on.
  std::uint32_t jobs = 0;  ///< See SessionTable::run_job().
  bool reads_snapshot = false;
  std::shared_ptr<const SessionView> view;  ///< That snapshot, while it is open.
  bool may_return = false;                  ///< Its connection was lost, and not ended by us.
};

}  // namespace farblock::exports
