// What an attachment makes of a failure: another path, a pause, or the session's end.
#include <algorithm>

#include "initiator/native/control_client.h"
#include "os/error.h"

namespace farblock::initiator {
namespace {

using namespace std::chrono_literals;
using protocol::Step;

constexpr Duration kFirstPause = 1ms;
// A target that is restarting refuses at no cost, and should be found again quickly.
constexpr Duration kMaxPauseAfterRefusal = 100ms;
// Shorter than the time for which a target keeps the claim of a writer that it has lost.
constexpr Duration kMaxPause = 500ms;
// A key is put right by a person, and each refusal costs the target a handshake and a log line.
constexpr Duration kPauseAfterDenial = 2s;

}  // namespace

void Attachment::on_refused(const Error& error) {
  if (asked_ == Step::kAttach && claiming_ && on_claim_refused(error)) return;
  // The only volume may have another name by now, or on this path. Its identity will tell.
  if (asked_ == Step::kQuery && error.code == Errc::kNotFound && volume_ != address_.volume) {
    volume_.clear();
    return ask({.step = Step::kQuery});
  }
  // The other paths lead to the same writer.
  if (error.code == Errc::kBusy && impatient()) {
    return end(fail(error, "cannot attach to {}", address_.to_string()).value());
  }
  const bool unknown = error.code == Errc::kNotFound || error.code == Errc::kInvalidArgument;
  give_up_attempt(error, unknown && !has_attached_);
}

void Attachment::give_up_attempt(const Error& error, bool lasting) {
  const bool was_attached = phase_ == Phase::kAttached;
  Error cause = make_error(error.code, "{} {}: {}", was_attached ? "lost" : "cannot attach to",
                           address_.to_string(), error.message);
  if (closing_ || error.code == Errc::kFenced) return end(std::move(cause));
  if (!has_attached_ && (error.code == Errc::kUnsupported || error.code == Errc::kProtocol)) {
    lasting = true;
  }
  // After a redirect, what has failed is none of the present paths.
  const bool news = redirected_ || paths_.note_failure(cause, lasting);
  Error all = paths_.failures().value_or(cause);
  if (paths_.all_failed_lastingly() || (impatient() && paths_.all_failed())) {
    return end(std::move(all));
  }

  disconnect();
  status_.connected = status_.holds_claim = false;
  status_.problem = all.message;
  state_.set_status(status_);
  state_.retract(std::move(all));
  if (news && !impatient()) {
    if (has_attached_ || config_.session.logged_problem.find(cause.message) == std::string::npos) {
      // The target hangs up on a paused guest's source when the guest goes on elsewhere.
      const bool is_routine = was_attached && wish_.access == AttachOptions::Access::kPause;
      log(config_.disk.log, is_routine ? LogLevel::kInfo : LogLevel::kWarning, "{}; trying again",
          cause.message);
    }
    tell_of_change();
  }
  if (redirected_) return enter(Phase::kPausing, {});
  // A target that has closed the connection may be back at once. A silent one is tried last.
  if (!was_attached || error.code == Errc::kTimedOut) paths_.move_on();
  if (!was_attached) ++failures_;
  pause_after(error.code);
}

void Attachment::pause_after(Errc code) {
  if (failures_ % paths_.size() != 0) return enter(Phase::kPausing, {});
  if (paths_.all_denied()) return enter(Phase::kPausing, kPauseAfterDenial);
  const bool refused = code == Errc::kRefused || code == Errc::kDisconnected;
  enter(Phase::kPausing, std::min(pause_, refused ? kMaxPauseAfterRefusal : kMaxPause));
  pause_ = std::clamp(pause_ * 2, kFirstPause, kMaxPause);
}

void Attachment::end(Error error) {
  disconnect();
  enter(Phase::kClosed, Duration::max());
  const bool abandoned = state_.standing().ended != Errc::kOk;
  if (!closing_ && !abandoned && has_attached_) {
    log(config_.disk.log, LogLevel::kError, "{}", error.message);
  }
  state_.end(std::move(error));
  tell_of_change();
}

}  // namespace farblock::initiator
