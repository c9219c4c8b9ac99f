// Finds the extents that clients ask for, on other threads.
#pragma once

#include <cstdint>
#include <deque>
#include <map>

#include "export/session_table.h"

namespace farblock::exports {

/// A part of SessionTable. Only a few jobs run for each volume, so that storage which hangs ties up
/// only that many threads. The other requests wait in turn.
class ExtentJobs {
 public:
  explicit ExtentJobs(SessionTable& table) : table_(table) {}

  /// See SessionTable::request_extents().
  Result<> submit(ConnectionId id, ExtentsRequest request);

 private:
  struct Waiting {
    ConnectionId client;
    std::uint64_t session;
    ExtentsRequest request;
  };
  struct Jobs {
    std::size_t running = 0;
    std::deque<Waiting> waiting;
  };

  /// `volume` is an ExportedVolume::id.
  void start_waiting(std::uint64_t volume);
  void start(Session& session, Waiting next);
  [[nodiscard]] bool has_left(ConnectionId id) const;

  SessionTable& table_;
  std::map<std::uint64_t, Jobs> by_volume_;  // Only those that have a job.
};

}  // namespace farblock::exports
