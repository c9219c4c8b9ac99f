#include "service/daemon/volume_slot.h"

#include <algorithm>

#include "os/thread/thread.h"
#include "service/config/keys.h"

namespace farblock::service {

std::optional<volume::Volume::Damage> VolumeSlot::damage() const {
  const std::lock_guard lock(mutex_);
  const auto volume = volume_.lock();
  return volume ? volume->damage() : std::nullopt;
}

void VolumeSlot::mark_if_failed(exports::VolumeStatus& status) const {
  if (const auto damaged = damage()) {
    status.state = "failed";
    status.cause = damaged->cause;
  } else if (status.state == "opening" && failed_to_open_ &&
             settings_.spec.kind != volume::Kind::kRbd) {
    status.state = "failed";
  }
}

Result<> VolumeSlot::start_retrying(target::VolumeHost& host, const LogCallback& sink) {
  if (open_) return {};
  return assign(thread_, os::start_thread("fb-retry", [this, &host, sink] { retry(host, sink); }));
}

void VolumeSlot::retry(target::VolumeHost& host, const LogCallback& sink) {
  constexpr Duration kFirstRetryInterval = std::chrono::seconds(1);
  constexpr Duration kMaxRetryInterval = std::chrono::seconds(15);
  FARBLOCK_ASSERT(attempt_);
  std::string logged;
  for (Duration pause = kFirstRetryInterval;; pause = std::min(2 * pause, kMaxRetryInterval)) {
    std::optional<OpenResult> outcome = std::exchange(outcome_, std::nullopt);
    if (!outcome) outcome = attempt_->take(TimePoint::max(), stop_.get_token());
    if (!outcome || stop_.stop_requested()) return;
    const Result<> added = add_to_host(*outcome, host, sink);
    if (added) return;
    outcome.reset();
    const std::string why = without_keys(added.error().message);
    if (std::exchange(logged, why) != why) {
      static_cast<void>(host.add_volume({.name = settings_.name, .why_not_open = why}));
      failed_to_open_ = true;
      log(sink, LogLevel::kError, "volume {} is not served, and will be tried again: {}",
          settings_.name, why);
    }
    // The result has been taken already, so this only sleeps until the time is up or a stop comes.
    static_cast<void>(attempt_->take(os::now() + pause, stop_.get_token()));
    if (stop_.stop_requested()) return;
    attempt_ = attempt_->restart(sink);
  }
}

Result<> VolumeSlot::add_to_host(const OpenResult& opened, target::VolumeHost& host,
                                 const LogCallback& sink) {
  FARBLOCK_TRY(opened);
  FARBLOCK_TRY(host.add_volume(to_serve(settings_, *opened)));
  std::unique_lock lock(mutex_);
  volume_ = *opened;
  open_ = true;
  lock.unlock();
  log_volume(settings_, **opened, sink);
  return {};
}

}  // namespace farblock::service
