// The flush of volumes that a target is about to let go of.
#pragma once

#include <memory>
#include <vector>

#include "export/exported_volume.h"
#include "os/clock.h"
#include "volume/io_channel.h"

namespace farblock::target {

/// Thread: one. Its destructor waits for flushes that run() gave up on.
class LastFlush {
 public:
  void add(std::shared_ptr<exports::ExportedVolume> served) {
    volumes_.push_back(std::move(served));
  }

  /// Blocks. Once only. A failure is recorded for the volume's next user, since no initiator has
  /// heard of it. Errors: kTimedOut; a flush's own.
  Result<> run(TimePoint deadline);

 private:
  std::vector<std::shared_ptr<exports::ExportedVolume>> volumes_;
  std::vector<volume::Request> flushes_;
  std::unique_ptr<volume::IoChannel> queue_;
};

}  // namespace farblock::target
