// Calls a function once a second, on a thread that all volumes share.
#pragma once

#include <functional>
#include <memory>

#include "farblock/result.h"
#include "os/intrusive_list.h"

namespace farblock::volume {

/// Thread: one at a time, and not the one that calls `tick`.
class PeriodicTask {
 public:
  ~PeriodicTask() { stop(); }

  /// Call it once. `tick` must not block for long, because the other tasks wait for it.
  Result<> start(std::function<void()> tick);
  /// Waits for a running call of `tick`.
  void stop();

 private:
  struct Thread;
  std::shared_ptr<Thread> thread_;
  std::function<void()> tick_;
  os::IntrusiveList<PeriodicTask>::Entry entry_{this};
};

}  // namespace farblock::volume
