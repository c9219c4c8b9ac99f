// The flush of volumes that no client hears of, as when they are about to be closed.
#pragma once

#include <future>
#include <memory>
#include <vector>

#include "export/export_state.h"
#include "os/clock.h"
#include "volume/io_channel.h"

namespace farblock::exports {

/// Thread: one. Its destructor waits for flushes that run() gave up on.
class ShutdownFlush {
 public:
  void add(std::shared_ptr<ExportedVolume> exported) { volumes_.push_back(std::move(exported)); }

  /// Blocks; call it only once. No initiator hears of a failure, so it is recorded for the
  /// volume's next user. Errors: kTimedOut; a flush's own.
  Result<> run(TimePoint deadline);

 private:
  std::vector<std::shared_ptr<ExportedVolume>> volumes_;
  std::vector<volume::Request> flushes_;
  std::unique_ptr<volume::IoChannel> channel_;
};

/// Flushes and closes a removed volume on another thread, as both may block. Then sets `done`.
ReleaseCallback release_in_background(std::shared_ptr<std::promise<Result<>>> done);

}  // namespace farblock::exports
