// What all IoExecutors on one thread share.
#pragma once

#include <cstdint>
#include <functional>
#include <utility>

#include "export/staging/staging_reserves.h"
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
  std::function<void(std::uint64_t volume_id)> on_sync_failed;  ///< For the control thread.
  bool needs_submit = false;
};

}  // namespace farblock::exports
