// Bounds a listener's connections that have not yet made a Request, across all workers.
#pragma once

#include <map>
#include <mutex>

#include "fabric/core/connection_ref.h"

namespace farblock::fabric::detail {

/// When it is full it evicts the oldest, so silent peers cannot keep a real one out. Thread: any.
class HandshakeBacklog {
 public:
  /// Never uses more than a quarter of the process's descriptors, whatever `limit` is.
  explicit HandshakeBacklog(std::size_t limit);

  /// Returns an id for leave(), which is never 0.
  std::uint64_t enter(const ConnectionRef& connection);
  void leave(std::uint64_t id);
  /// Evicts a few of the oldest, to free their descriptors. Returns false if there are none.
  bool reclaim_descriptors();

 private:
  void evict_oldest(const std::string& why);

  const std::size_t limit_;
  std::mutex mutex_;
  std::map<std::uint64_t, ConnectionRef> waiting_;
  std::uint64_t last_id_ = 0;
};

}  // namespace farblock::fabric::detail
