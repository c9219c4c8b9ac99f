// A listener's connections that are short of a Request, on whichever workers they are.
#pragma once

#include <map>
#include <mutex>

#include "fabric/core/connection_ref.h"

namespace farblock::fabric::detail {

/// When it is full the oldest goes, not the newest: silent peers cannot keep a real one out.
/// Thread: any.
class HandshakeBacklog {
 public:
  /// Takes no more than a share of the process's descriptors, whatever `most` is.
  explicit HandshakeBacklog(std::size_t limit);

  /// A ticket for leave(), which is never 0.
  std::uint64_t enter(const ConnectionRef& connection);
  void leave(std::uint64_t id);
  /// Has a few of the oldest ended, for their descriptors; false if there are none.
  bool reclaim_descriptors();

 private:
  void evict_oldest(const std::string& why);

  const std::size_t limit_;
  std::mutex mutex_;
  std::map<std::uint64_t, ConnectionRef> waiting_;
  std::uint64_t last_id_ = 0;
};

}  // namespace farblock::fabric::detail
