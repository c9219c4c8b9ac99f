// What all IoExecutors on one thread share.
#pragma once

#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

#include "export/limit/queue_limiter.h"
#include "export/staging/staging_reserves.h"
#include "export/stall/stall_timer.h"
#include "os/thread/loop.h"
#include "volume/io_channel.h"

namespace farblock::exports {

/// The worker owns all that this refers to. Thread: the worker's.
struct IoContext {
  void start_on_volume(volume::Volume& volume, volume::Request& request) {
    channel.start(volume, request);
    needs_submit = true;
  }
  void submit_to_volumes() {
    if (!std::exchange(needs_submit, false)) return;
    channel.submit();
    loop.wake(poller);
  }

  std::size_t worker_index;
  const LogCallback& log;
  os::Loop& loop;
  os::Poller& poller;  ///< Polls `channel`, and then advances the active executors.
  volume::IoChannel& channel;
  StagingPool& staging;
  StagingReserves& reserves;
  LimitTimer& limit_timer;
  StallTimer* stall_timer;  ///< Another thread's. Null if nothing looks for stalls.
  std::function<void(std::uint64_t volume_id)> on_sync_failed;  ///< For the control thread.
  bool needs_submit = false;
  std::uint64_t last_connection = 0;  ///< The front ends share it, for ConnectionId::number.
};

/// Advances each of the executors that have asked for it, and removes those that have no more work.
/// Returns whether any made progress.
template <typename Executor>
bool advance_all(std::vector<Executor*>& active) {
  bool worked = false;
  std::size_t kept = 0;
  for (std::size_t i = 0; i < active.size(); ++i) {  // An executor may activate another.
    Executor* const executor = active[i];
    worked |= executor->advance();
    if (executor->stays_active()) active[kept++] = executor;
  }
  active.resize(kept);
  return worked;
}

}  // namespace farblock::exports
