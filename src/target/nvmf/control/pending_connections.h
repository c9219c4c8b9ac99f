// Bounds the number and the age of the connections that have not been let in yet.
#pragma once

#include <list>
#include <map>
#include <optional>
#include <string>

#include "export/session.h"
#include "farblock/result.h"
#include "os/clock.h"

namespace farblock::target::nvmf {

/// Linux opens the connections of all its I/O queues, up to 128, before it sends Connect on the
/// first. So those that a controller is known to expect have more time, and strangers cannot push
/// them out.
class PendingConnections {
 public:
  static constexpr std::size_t kMaxPerPort = 256;
  /// An expected connection has this many times the timeout.
  static constexpr int kExpectedFactor = 6;

  struct Overdue {
    exports::ConnectionId id;
    Error why;
  };

  explicit PendingConnections(Duration timeout) : timeout_(timeout) {}

  /// Its time starts at the next take_overdue(). `expected_on` is its path, or else empty.
  /// Both calls do nothing if it is so already.
  void add(exports::ConnectionId id, std::uint16_t port_id, const std::string& expected_on = {});
  void remove(exports::ConnectionId id);
  [[nodiscard]] std::size_t expected_on(const std::string& path) const;

  /// Removes and returns a connection that has to be closed. Call it until there is none.
  std::optional<Overdue> take_overdue(TimePoint now);
  [[nodiscard]] TimePoint next_deadline() const;

 private:
  struct Entry {
    exports::ConnectionId id;
    std::string expected_on;
    TimePoint deadline = TimePoint::max();
  };
  using Line = std::list<Entry>;                 // The oldest is first.
  static constexpr std::uint16_t kExpected = 0;  // In place of a port's id.

  const Duration timeout_;
  std::map<std::uint16_t, Line> lines_;
  std::map<exports::ConnectionId, std::pair<Line*, Line::iterator>> places_;
  std::map<std::string, std::size_t> expected_;
};

}  // namespace farblock::target::nvmf
