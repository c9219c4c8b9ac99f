// Trying a volume again, more and more slowly.
#include "service/daemon/volume_slot.h"

#include <algorithm>

#include "os/thread/thread.h"
#include "service/config/keys.h"

namespace farblock::service {
namespace {

constexpr Duration kFirstRetry = std::chrono::seconds(1);
constexpr Duration kSlowestRetry = std::chrono::seconds(15);

}  // namespace

void VolumeSlot::hold(const std::shared_ptr<volume::Volume>& volume) {
  const std::lock_guard lock(mutex_);
  volume_ = volume;
  open_ = true;
}

std::optional<volume::Volume::Damage> VolumeSlot::damage() const {
  const std::lock_guard lock(mutex_);
  const auto volume = volume_.lock();
  return volume ? volume->damage() : std::nullopt;
}

void VolumeSlot::amend(exports::VolumeStatus& status) const {
  if (const auto damaged = damage()) {
    status.state = "failed";
    status.cause = damaged->cause;
  } else if (status.state == "opening" && failed_to_open_ &&
             settings_.spec.kind != volume::Kind::kRbd) {
    status.state = "failed";
  }
}

void VolumeSlot::postpone(VolumeOpening attempt, std::optional<Opened> outcome) {
  failed_to_open_ = outcome.has_value();
  attempt_ = std::move(attempt);
  outcome_ = std::move(outcome);
}

Result<> VolumeSlot::keep_trying(target::Target& target, const LogCallback& sink) {
  if (open_) return {};
  auto thread = os::start_thread("fb-retry", [this, &target, sink] { retry(target, sink); });
  FARBLOCK_TRY(thread);
  thread_ = std::move(*thread);
  return {};
}

void VolumeSlot::retry(target::Target& target, const LogCallback& sink) {
  FARBLOCK_ASSERT(attempt_);
  std::string logged;
  for (Duration pause = kFirstRetry;; pause = std::min(2 * pause, kSlowestRetry)) {
    std::optional<Opened> outcome = std::exchange(outcome_, std::nullopt);
    if (!outcome) outcome = attempt_->take(TimePoint::max(), stop_.get_token());
    if (!outcome || stop_.stop_requested()) return;
    const Result<> added = hand_over(*outcome, target, sink);
    if (added) return;
    outcome.reset();
    const std::string why = without_keys(added.error().message);
    if (std::exchange(logged, why) != why) {
      static_cast<void>(target.add_volume({.name = settings_.name, .why_not_open = why}));
      failed_to_open_ = true;
      log(sink, LogLevel::kError, "volume {} is not served, and will be tried again: {}",
          settings_.name, why);
    }
    // Its outcome is gone, so this is a sleep that a stop cuts short.
    static_cast<void>(attempt_->take(os::now() + pause, stop_.get_token()));
    if (stop_.stop_requested()) return;
    attempt_ = attempt_->again(sink);
  }
}

Result<> VolumeSlot::hand_over(const Opened& opened, target::Target& target,
                               const LogCallback& sink) {
  FARBLOCK_TRY(opened);
  FARBLOCK_TRY(target.add_volume({settings_.name, *opened}));
  hold(*opened);
  log_volume(settings_, **opened, sink);
  return {};
}

}  // namespace farblock::service
