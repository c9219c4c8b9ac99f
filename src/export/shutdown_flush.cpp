#include "export/shutdown_flush.h"

#include <algorithm>

#include "os/error.h"
#include "os/fd.h"
#include "os/thread/thread.h"

namespace farblock::exports {
namespace {

Result<> record_failed_flush(const ExportedVolume& exported, Errc code) {
  if (exported.state_file)
    FARBLOCK_TRY(exported.state_file->note_failed_syncs(exported.failed_syncs()));
  return fail(code, "cannot flush volume {}: {}", exported.name, describe(code));
}

}  // namespace

Result<> ShutdownFlush::run(TimePoint deadline) {
  FARBLOCK_TRY(assign(channel_, volume::IoChannel::create()));
  flushes_.resize(volumes_.size(), {.operation = block::Op::kFlush});
  for (std::size_t i = 0; i < volumes_.size(); ++i) {
    // What a cluster has acknowledged is durable.
    volume::Volume& volume = *volumes_[i]->volume;
    if (volume.cluster_lock() == nullptr) channel_->start(volume, flushes_[i]);
  }
  while (channel_->poll(), channel_->in_flight() != 0) {
    const Duration left = std::min<Duration>(deadline - os::now(), std::chrono::minutes(1));
    if (left <= Duration::zero()) return fail(Errc::kTimedOut, "a volume's last flush hangs");
    if (channel_->arm()) os::wait_readable(channel_->fd(), left);
  }
  Result<> result;
  for (std::size_t i = 0; i < volumes_.size(); ++i) {
    const Errc code = flushes_[i].result;
    if (code != Errc::kOk) result = record_failed_flush(*volumes_[i], code);
  }
  return result;
}

ReleaseCallback release_in_background(std::shared_ptr<std::promise<Result<>>> done) {
  return [promise = std::move(done)](std::shared_ptr<ExportedVolume> exported) {
    auto flush = std::make_shared<std::optional<ShutdownFlush>>();
    flush->emplace().add(std::move(exported));
    const auto task = [promise, flush] {
      Result<> flushed = (*flush)->run(TimePoint::max());
      flush->reset();
      promise->set_value(std::move(flushed));
    };
    if (!os::run_in_background(task)) task();
  };
}

}  // namespace farblock::exports
