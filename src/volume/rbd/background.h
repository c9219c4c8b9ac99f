// Waits for a limited time for work that a silent cluster can block for ever.
#pragma once

#include <future>
#include <utility>

#include "os/clock.h"
#include "os/thread/thread.h"

namespace farblock::volume {

/// Runs `task` on another thread, where it goes on after `limit`. It must own all that it touches.
template <typename Task>
void run_for_at_most(Duration limit, Task task) {
  std::promise<void> done;
  const std::future<void> finished = done.get_future();
  const auto started =
      os::run_in_background([work = std::move(task), done = std::move(done)]() mutable {
        work();
        done.set_value();
      });
  if (started) finished.wait_for(limit);
}

}  // namespace farblock::volume
