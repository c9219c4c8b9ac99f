// What an attachment says of its claim, and what it does when that is refused.
#include <algorithm>

#include "initiator/native/control_client.h"
#include "initiator/recovery/handover.h"
#include "os/error.h"

namespace farblock::initiator {
namespace {

using protocol::Step;
using Access = AttachOptions::Access;

constexpr Duration kShortestWaitForSource = std::chrono::milliseconds(10);
constexpr Duration kMaxWaitForSource = std::chrono::milliseconds(500);

}  // namespace

bool Attachment::wants_claim() const {
  if (!config_.disk.writable) return false;
  // A target that knows of no pause would keep the guest's continuation out.
  if (wish_.access == Access::kPause) return has_history_ && flush_tracker_.generation() != 0;
  return wish_.access != Access::kRead;
}

protocol::WriterNote Attachment::note() const {
  protocol::WriterNote note = flush_tracker_.note();
  note.guest = wish_.guest;
  note.position = wish_.access == Access::kWrite ? 0 : wish_.position;
  return note;
}

void Attachment::attach() {
  using protocol::Attach;
  using protocol::AttachTerms;
  claiming_ = wants_claim();
  if (!claiming_ && wish_.marks_reads && !wish_.read_since && has_history_) {
    return ask(mark_request());
  }
  const std::uint32_t flags = (claiming_ ? Attach::kWrite : 0) |
                              (claiming_ && force_ ? Attach::kForce : 0) |
                              (attached_as_ == name() ? Attach::kAgain : 0);
  AttachTerms terms{.note = note(),
                    .started_at = wish_.started_at,
                    .read_since = wish_.read_since.value_or(block::WriteMark{}),
                    .flags = wish_.migrated ? AttachTerms::kMigrated : 0};
  config_.host.copy(terms.host.data(), terms.host.size());
  protocol::Control request{.step = Step::kAttach, .text = name()};
  request.set_body(Attach{config_.instance, claiming_ ? flush_tracker_.generation() : 0, flags, 0});
  request.append_to_body(terms);
  ask(std::move(request));
}

void Attachment::detach() {
  using protocol::Detach;
  protocol::Control request{.step = Step::kDetach};
  request.set_body(Detach{note(), !closing_ && wants_claim() ? Detach::kKeepClaim : 0});
  ask(std::move(request));
}

bool Attachment::on_claim_refused(const Error& error) {
  const Errc code = error.code;
  const bool is_anothers = code == Errc::kBusy || code == Errc::kDataLost;
  if (wish_.migrated && is_anothers) {
    await_source(error);
    return true;
  }
  const bool may_not_write = is_anothers || code == Errc::kReadOnly || code == Errc::kAccessDenied;
  if (wish_.access == Access::kPause && code == Errc::kFenced) {
    log(config_.disk.log, LogLevel::kInfo, "{} while this client was paused", error.message);
  } else if (may_not_write && intent_) {
    state_.settle(*std::exchange(intent_, std::nullopt),
                  fail(error, "cannot write to {}", address_.to_string()));
    tell_of_change();
  } else {
    return false;
  }
  wish_.access = Access::kRead;
  attach();
  return true;
}

// Attaching as a reader meanwhile would show the guest what another writer may have written.
void Attachment::await_source(const Error& refusal) {
  if (!refused_since_) refused_since_ = now_;
  const Duration waited = now_ - *refused_since_;
  // A verdict on the guest's position is also asked for again, since more rings may yet start.
  const Duration patience =
      kHandoverWithin + (refusal.code == Errc::kBusy ? *wish_.migrated : Duration());
  Error cause =
      make_error(Errc::kFenced, "cannot go on with {}: {}", address_.to_string(), refusal.message);
  if (waited >= patience) return end(std::move(cause));
  disconnect();
  state_.retract(std::move(cause));
  enter(Phase::kPausing, std::clamp(waited, kShortestWaitForSource, kMaxWaitForSource));
}

}  // namespace farblock::initiator
