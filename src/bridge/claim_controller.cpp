// The steps of a claim: drain the queues, ask the target, and publish the answer.
#include "bridge/claim_controller.h"

#include <algorithm>

#include "initiator/recovery/handover.h"
#include "os/error.h"

namespace farblock::bridge {
namespace {

constexpr Duration kMinRetryPause = std::chrono::milliseconds(10);
constexpr Duration kMaxRetryPause = std::chrono::milliseconds(500);
constexpr Duration kRefuseWritesFor = std::chrono::seconds(1);

}  // namespace

Duration ClaimController::next_timeout() const {
  return retry_at_ ? std::max(*retry_at_ - os::now(), Duration::zero()) : Duration::max();
}

void ClaimController::drain(Access access) {
  step_ = Step::kDraining;
  access_ = access;
  forwarders_.policy().paused = true;
  forwarders_.publish_policy();
}

void ClaimController::begin(Access access) {
  step_ = Step::kAsking;
  access_ = access;
  forwarders_.policy().paused = true;
  request_ = hooks_.make_request(access);
  ++requests_;
  begun_at_ = asked_at_ = os::now();
  retry_at_.reset();
  initiator::Session& session = attachment_.session();
  session.begin_claim(request_.resume, request_.options);
  if (request_.options.migrated || !session.status().connected) return;
  const DiskConfig& config = attachment_.config();
  static_cast<void>(
      session.await_claim(std::min<Duration>(config.options.control_timeout, config.stop_timeout)));
}

void ClaimController::revise(std::uint64_t started_at, bool migrated) {
  if (request_.options.started_at == started_at) return;
  const bool stands_by = access_ == Access::kStandBy;
  if (step_ == Step::kAsking && (migrated || stands_by)) {
    begin(access_);
  } else if (step_ == Step::kIdle && stands_by) {
    drain(Access::kStandBy);
    advance();
  }
}

void ClaimController::advance() {
  if (step_ == Step::kIdle) {
    if (held() || !forwarders_.any(&IoForwarder::wants_claim)) return;
    drain(Access::kWrite);
  }
  if (step_ == Step::kDraining) {
    if (forwarders_.any(&IoForwarder::busy)) return;
    begin(access_);
  }
  const auto answer = poll_answer();
  if (!answer) return;
  const bool granted = answer->has_value();
  step_ = Step::kIdle;
  if (granted) attachment_.config().options.force = false;
  hooks_.on_answer(granted);
  const std::string refusal = granted ? "" : answer->error().message;
  if (std::exchange(logged_refusal_, refusal) != refusal && !refusal.empty() &&
      !attachment_.info().read_only && !attachment_.session().ended()) {
    log(attachment_.log_sink(), LogLevel::kWarning, "{}; writes fail meanwhile", refusal);
  }
  IoPolicy& policy = forwarders_.policy();
  policy.paused = false;
  policy.claimed = granted && access_ == Access::kWrite;  // After a standby, a write asks again.
  policy.refuse_writes_until = granted ? TimePoint() : os::now() + kRefuseWritesFor;
  forwarders_.publish_policy();
}

// A first request that finds the volume held is retried for a moment: the holder may be leaving.
std::optional<Result<>> ClaimController::poll_answer() {
  initiator::Session& session = attachment_.session();
  const TimePoint now = os::now();
  if (retry_at_) {
    if (now < *retry_at_) return std::nullopt;
    retry_at_.reset();
    asked_at_ = now;
    session.begin_claim(request_.resume, request_.options);
  }
  Result<> answer = session.await_claim(Duration::zero());
  if (answer) return answer;
  if (answer.error().code == Errc::kTimedOut) {
    const Duration timeout = attachment_.config().options.io_timeout;
    if (timeout == Duration::zero() || now - asked_at_ < timeout) return std::nullopt;
    return fail(Errc::kTimedOut, "the claim timed out after {:g} s: {}", in_seconds(timeout),
                session.status().problem);
  }
  const Duration waited = now - begun_at_;
  if (answer.error().code != Errc::kBusy || requests_ > 1 || waited >= initiator::kHandoverWithin) {
    return answer;
  }
  retry_at_ = now + std::clamp(waited, kMinRetryPause, kMaxRetryPause);
  return std::nullopt;
}

Result<> ClaimController::release(initiator::AttachOptions options) {
  step_ = Step::kIdle;
  access_ = Access::kRead;
  retry_at_.reset();
  forwarders_.policy() = {};
  if (std::exchange(requests_, 0) == 0) return {};
  Result<> released;
  attachment_.with_watchdog([&] { released = attachment_.session().release(std::move(options)); });
  owes_flush_ = !released;
  if (!released) return fail(released.error(), "the last writes may not be durable");
  return {};
}

}  // namespace farblock::bridge
