// The snapshots that sessions read in place of their volumes: opens, keeps and closes them.
#pragma once

#include <cstdint>
#include <map>
#include <memory>

#include "export/session_table.h"

namespace farblock::exports {

/// Dropping the last reference closes the snapshot, which may block.
struct SessionView : Moment {
  std::shared_ptr<ExportedVolume> source;
  std::shared_ptr<volume::Volume> volume;  ///< After `source`, which must outlive it.
};

/// A part of SessionTable. A session lasts until its snapshot is closed, and so holds its volume.
class SessionViews {
 public:
  /// How long a snapshot waits for a client whose connection was lost.
  static constexpr Duration kKeptFor = std::chrono::seconds(2);

  explicit SessionViews(SessionTable& table) : table_(table) {}

  /// For an attach. Gives the session the snapshot that its initiator had, or starts to take one.
  /// Returns false while the attach has to wait. A failure of that job ends the session, and
  /// answers the attach. Errors: kNoResources.
  Result<bool> open(Session& session);
  /// Starts to close the session's snapshot, if it has one. It must have no queue.
  void close(Session& session);
  /// For a session with no connection, queue or job. Returns false if it has no snapshot.
  /// Otherwise the snapshot is closed, now or later, and that ends the session.
  bool retire(Session& session);
  /// Closes the snapshots that wait in vain. Returns when to call it again.
  TimePoint advance(TimePoint now);

 private:
  void on_opened(Session& session, Result<std::shared_ptr<const SessionView>> view);
  void give_back(const ExportState& state);

  SessionTable& table_;
  std::map<const ExportState*, std::size_t> counts_;  // Sessions that have or await a snapshot.
  std::map<std::uint64_t, std::optional<TimePoint>> kept_until_;  // By session.
};

}  // namespace farblock::exports
