// Flushing several volumes at once, and waiting for them.
#include "target/last_flush.h"

#include <algorithm>

#include "os/error.h"
#include "os/fd.h"

namespace farblock::target {
namespace {

Result<> record_failed_flush(const exports::ExportedVolume& served, Errc code) {
  if (served.state_file) FARBLOCK_TRY(served.state_file->note_failed_syncs(served.failed_syncs()));
  return fail(code, "cannot flush volume {}: {}", served.name, describe(code));
}

}  // namespace

Result<> LastFlush::run(TimePoint deadline) {
  auto queue = volume::IoChannel::create();
  FARBLOCK_TRY(queue);
  queue_ = std::move(*queue);
  flushes_.resize(volumes_.size(), {.operation = block::Op::kFlush});
  for (std::size_t i = 0; i < volumes_.size(); ++i) {
    // What a cluster has acknowledged is durable.
    volume::Volume& volume = *volumes_[i]->volume;
    if (volume.cluster() == nullptr) queue_->start(volume, flushes_[i]);
  }
  while (queue_->poll(), queue_->in_flight() != 0) {
    const Duration left = std::min<Duration>(deadline - os::now(), std::chrono::minutes(1));
    if (left <= Duration::zero()) return fail(Errc::kTimedOut, "a volume's last flush hangs");
    if (queue_->arm()) os::wait_readable(queue_->fd(), left);
  }
  Result<> result;
  for (std::size_t i = 0; i < volumes_.size(); ++i) {
    const Errc code = flushes_[i].result;
    if (code != Errc::kOk) result = record_failed_flush(*volumes_[i], code);
  }
  return result;
}

}  // namespace farblock::target
