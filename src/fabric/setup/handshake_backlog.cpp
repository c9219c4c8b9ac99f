// Limiting what strangers can take of descriptors and memory.
#include "fabric/setup/handshake_backlog.h"

#include <sys/resource.h>

#include "fabric/core/connection.h"

namespace farblock::fabric::detail {
namespace {

// A connection can need several descriptors.
constexpr int kEvictedForRoom = 8;

std::size_t share_of_descriptors() {
  rlimit limit{RLIM_INFINITY, RLIM_INFINITY};
  getrlimit(RLIMIT_NOFILE, &limit);
  return static_cast<std::size_t>(std::clamp<rlim_t>(limit.rlim_cur / 4, 1, UINT32_MAX));
}

}  // namespace

Lobby::Lobby(std::size_t most) : most_(std::min(most, share_of_descriptors())) {}

std::uint64_t Lobby::enter(const ConnectionRef& connection) {
  const std::lock_guard lock(mutex_);
  if (waiting_.size() >= most_) {
    evict_oldest(fmt::format("it was the oldest of {} unauthenticated connections", most_));
  }
  waiting_.emplace(++last_ticket_, connection);
  return last_ticket_;
}

void Lobby::leave(std::uint64_t ticket) {
  const std::lock_guard lock(mutex_);
  waiting_.erase(ticket);
}

bool Lobby::reclaim_descriptors() {
  const std::lock_guard lock(mutex_);
  if (waiting_.empty()) return false;
  for (int count = 0; count < kEvictedForRoom && !waiting_.empty(); ++count) {
    evict_oldest("it was unauthenticated when the server ran out of descriptors");
  }
  return true;
}

void Lobby::evict_oldest(const std::string& why) {
  waiting_.begin()->second.post([why](Connection& connection) { connection.evict(why); });
  waiting_.erase(waiting_.begin());
}

}  // namespace farblock::fabric::detail
