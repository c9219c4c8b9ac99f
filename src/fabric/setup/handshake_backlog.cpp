#include "fabric/setup/handshake_backlog.h"

#include <sys/resource.h>

#include "fabric/core/connection.h"

namespace farblock::fabric::detail {
namespace {

// A connection can need several descriptors.
constexpr int kEvictedForDescriptors = 8;

std::size_t share_of_descriptors() {
  rlimit limit{RLIM_INFINITY, RLIM_INFINITY};
  getrlimit(RLIMIT_NOFILE, &limit);
  return static_cast<std::size_t>(std::clamp<rlim_t>(limit.rlim_cur / 4, 1, UINT32_MAX));
}

}  // namespace

HandshakeBacklog::HandshakeBacklog(std::size_t limit)
    : limit_(std::min(limit, share_of_descriptors())) {}

std::uint64_t HandshakeBacklog::enter(const ConnectionRef& connection) {
  const std::lock_guard lock(mutex_);
  if (waiting_.size() >= limit_) {
    evict_oldest(fmt::format("it was the oldest of {} unauthenticated connections", limit_));
  }
  waiting_.emplace(++last_id_, connection);
  return last_id_;
}

void HandshakeBacklog::leave(std::uint64_t id) {
  const std::lock_guard lock(mutex_);
  waiting_.erase(id);
}

bool HandshakeBacklog::reclaim_descriptors() {
  const std::lock_guard lock(mutex_);
  if (waiting_.empty()) return false;
  for (int count = 0; count < kEvictedForDescriptors && !waiting_.empty(); ++count) {
    evict_oldest("it was unauthenticated when the server ran out of descriptors");
  }
  return true;
}

void HandshakeBacklog::evict_oldest(const std::string& why) {
  waiting_.begin()->second.post([why](Connection& connection) { connection.handshake.evict(why); });
  waiting_.erase(waiting_.begin());
}

}  // namespace farblock::fabric::detail
