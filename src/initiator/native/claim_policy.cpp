#include "initiator/native/claim_policy.h"

#include <algorithm>

#include "initiator/recovery/handover.h"

namespace farblock::initiator::native {

using Access = AttachOptions::Access;

ClaimPolicy::ClaimPolicy(const SessionConfig& config, const FlushTracker& flush_tracker)
    : config_(config),
      flush_tracker_(flush_tracker),
      options_{.access = config.session.claim_at_once ? Access::kWrite : Access::kRead,
               .marks_reads = config.disk.writable && !config.session.claim_at_once},
      force_(config.disk.force) {}

void ClaimPolicy::set_options(AttachOptions options) {
  options_ = std::move(options);
  if (!options_.migrated) refused_since_.reset();
}

bool ClaimPolicy::wants_claim(bool has_history) const {
  if (!config_.disk.writable) return false;
  // An older target cannot pause a claim, so keeping it would lock the migrated guest out.
  if (options_.access == Access::kPause) return has_history && flush_tracker_.generation() != 0;
  return options_.access != Access::kRead;
}

bool ClaimPolicy::needs_mark(bool has_history) const {
  return has_history && options_.marks_reads && !options_.read_since && !wants_claim(has_history);
}

block::WriterNote ClaimPolicy::writer_note() const {
  block::WriterNote note = flush_tracker_.writer_note();
  note.guest = options_.guest;
  note.position = options_.access == Access::kWrite ? 0 : options_.position;
  return note;
}

protocol::Control ClaimPolicy::attach_request(bool has_history) {
  using protocol::Attach;
  claiming_ = wants_claim(has_history);
  const std::uint32_t flags = (claiming_ ? Attach::kWrite : 0) |
                              (claiming_ && force_ ? Attach::kForce : 0) |
                              (attached_as_ == name() ? Attach::kAgain : 0) |
                              (config_.disk.snapshot ? Attach::kSnapshot : 0);
  protocol::AttachConditions conditions{
      .note = writer_note(),
      .started_at = options_.started_at,
      .read_since = options_.read_since.value_or(block::WriteMark{}),
      .flags = options_.migrated ? protocol::AttachConditions::kMigrated : 0};
  config_.host.copy(conditions.host.data(), conditions.host.size());
  protocol::Control request{.step = protocol::Step::kAttach, .text = name()};
  request.set_body(Attach{config_.instance, claiming_ ? flush_tracker_.generation() : 0, flags, 0});
  request.append_to_body(conditions);
  return request;
}

protocol::Control ClaimPolicy::detach_request(bool has_history, bool closing) const {
  const bool keeps_claim = !closing && wants_claim(has_history);
  protocol::Control request{.step = protocol::Step::kDetach};
  request.set_body(protocol::Detach{writer_note(), keeps_claim ? protocol::Detach::kKeepClaim : 0});
  return request;
}

void ClaimPolicy::note_attached() {
  attached_as_ = name();
  if (!claiming_) return;
  force_ = false;  // A reconnect must not take the volume back from a later writer.
  options_.migrated.reset();
  options_.read_since.reset();
  refused_since_.reset();
}

ClaimPolicy::Refusal ClaimPolicy::note_refusal(Errc code, bool awaited) {
  if (!claiming_) return Refusal::kFailure;
  const bool other_writer = code == Errc::kBusy || code == Errc::kDataLost;
  // Attaching as a reader meanwhile would show the guest what another writer may have written.
  if (options_.migrated && other_writer) return Refusal::kAwaitSource;
  const bool yielded = options_.access == Access::kPause && code == Errc::kFenced;
  const bool denied = other_writer || code == Errc::kReadOnly || code == Errc::kAccessDenied;
  if (!yielded && !(denied && awaited)) return Refusal::kFailure;
  options_.access = Access::kRead;
  return yielded ? Refusal::kYielded : Refusal::kDenied;
}

std::optional<Duration> ClaimPolicy::retry_delay(Errc code, TimePoint now) {
  constexpr Duration kMinSourceDelay = std::chrono::milliseconds(10);
  constexpr Duration kMaxSourceDelay = std::chrono::milliseconds(500);
  if (!refused_since_) refused_since_ = now;
  const Duration waited = now - *refused_since_;
  // A refusal of the guest's position is also retried briefly, because more rings may yet start.
  const Duration for_source =
      code == Errc::kBusy ? options_.migrated.value_or(Duration()) : Duration();
  if (waited >= kHandoverWithin + for_source) return std::nullopt;
  return std::clamp(waited, kMinSourceDelay, kMaxSourceDelay);
}

}  // namespace farblock::initiator::native
