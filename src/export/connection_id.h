// Identifies a client's connection among all threads.
#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>

namespace farblock::exports {

/// Each worker numbers its connections, control and queue alike, and uses no number twice.
struct ConnectionId {
  std::size_t worker = 0;
  std::uint64_t number = 0;

  // NOLINTNEXTLINE(modernize-use-nullptr): it objects to a 0 that the compiler writes.
  auto operator<=>(const ConnectionId&) const = default;
};

}  // namespace farblock::exports
