#include "initiator/native/control_client.h"

#include <algorithm>

#include "initiator/native/control_timing.h"
#include "initiator/native/volume_checks.h"
#include "initiator/recovery/tick.h"
#include "os/error.h"

namespace farblock::initiator::native {
namespace {

using namespace std::chrono_literals;
using protocol::Control;
using protocol::Step;

// An attach that lasts less than this does not reset the back-off.
constexpr Duration kStableAfter = 1s;

}  // namespace

ControlClient::ControlClient(const SessionConfig& config, ControlLink& link, SessionState& state,
                             FlushTracker& flush_tracker)
    : config_(config),
      link_(link),
      state_(state),
      flush_tracker_(flush_tracker),
      claim_(config, flush_tracker),
      paths_(config.addresses, config.session.last_path.address),
      key_(config.disk.key) {}

TimePoint ControlClient::advance(TimePoint now) {
  if (closed()) return TimePoint::max();
  now_ = now;
  if (now >= next_tick_) {
    state_.tick(now);
    next_tick_ = next_tick(now, tick_period(config_.disk));
  }
  if (const PathStatus path = state_.path_status(); path.ended != Errc::kOk) {
    end(state_.cause());
  } else if (phase_ == Phase::kAttached && path.session == 0) {
    fail_attempt(state_.cause());
  }
  if (phase_ == Phase::kAttached) {
    if (const Result<> sent = send_questions(); !sent) fail_attempt(sent.error());
  }
  for (;;) {
    if (timeout_) deadline_ = after(now, *std::exchange(timeout_, std::nullopt));
    if (now < deadline_) return std::min(deadline_, next_tick_);
    on_deadline();
  }
}

void ControlClient::enter(Phase phase, Duration timeout) {
  phase_ = phase;
  timeout_ = timeout;
}

void ControlClient::on_deadline() {
  if (phase_ == Phase::kBackingOff) return connect();
  if (phase_ == Phase::kAttached) {
    paths_.reset_back_off();
    return enter(Phase::kAttached, Duration::max());
  }
  fail_attempt(make_error(Errc::kTimedOut, "the target did not answer the {} within {:g} s",
                          protocol::name_of(step_), in_seconds(config_.disk.control_timeout)));
}

ClaimRequestId ControlClient::reattach(AttachOptions options) {
  const ClaimRequestId request{++claim_requests_};
  claim_awaited_ = true;
  claim_.set_options(std::move(options));
  status_.forget_reading_since();
  if (phase_ == Phase::kAttached) {
    drain();
  } else if (awaits(Step::kAttach) || awaits(Step::kMark)) {
    disconnect();  // The reply would be for the former options.
    enter(Phase::kBackingOff, {});
  } else if (phase_ == Phase::kBackingOff && claim_.awaits_source()) {
    enter(Phase::kBackingOff, {});
  }
  return request;
}

void ControlClient::redirect(const std::vector<DiskAddress>& addresses,
                             const std::optional<Key>& key) {
  paths_.assign(addresses, address_.to_string());
  key_ = key;
  redirected_ = true;
  if (phase_ == Phase::kBackingOff) enter(Phase::kBackingOff, {});
}

void ControlClient::close() {
  closing_ = true;
  if (phase_ == Phase::kAttached) return drain();
  if (!awaits(Step::kDrain) && !awaits(Step::kDetach))
    end({Errc::kCancelled, "the disk was closed"});
}

void ControlClient::connect() {
  address_ = paths_.current();
  key_in_use_ = key_;
  redirected_ = false;
  const std::chrono::milliseconds timeout = config_.disk.control_timeout;
  const Result<> started =
      link_.connect(address_.target,
                    {key_, paths_.connect_timeout(timeout), timeout,
                     keep_alive_timeout(config_.disk, paths_.size()), protocol::kFeatureHistory},
                    *this);
  if (!started) return fail_attempt(started.error());
  enter(Phase::kConnecting, Duration::max());  // The link enforces the connect timeout.
}

void ControlClient::on_connected(std::uint64_t target_features) {
  target_features_ = target_features;
  has_history_ = (target_features & protocol::kFeatureHistory) != 0;
  query();
}

void ControlClient::begin_step(Control request) {
  step_ = request.step;
  enter(Phase::kAwaitingReply, config_.disk.control_timeout);
  const Result<> sent = assign(step_sequence_, link_.send(std::move(request)));
  if (!sent) fail_attempt(sent.error());
}

// An address without a volume name keeps the volume that it found, even if the target gains others.
void ControlClient::query() {
  volume_name_ = address_.volume.empty() ? status_.last_path().volume : address_.volume;
  begin_step({.step = Step::kQuery, .text = volume_name_});
}

void ControlClient::attach() {
  const bool snapshot = config_.disk.snapshot;
  if (snapshot && (target_features_ & protocol::kFeatureViews) == 0) {
    return on_refused({Errc::kUnsupported, "the target is too old to give a snapshot; upgrade it"});
  }
  const bool needs_mark = snapshot ? moment_.needs_first_mark() : claim_.needs_mark(has_history_);
  begin_step(needs_mark ? mark_request() : claim_.attach_request(has_history_));
}

void ControlClient::drain() {
  state_.unpublish({Errc::kBusy, "the session is being renewed"});
  begin_step({.step = Step::kDrain});
}

Result<> ControlClient::send_questions() {
  std::optional<block::WriteMark> known;
  if (config_.disk.snapshot) known = moment_.fixed_mark(volume_.identity);
  FARBLOCK_TRY(marks_.send_next(has_history_ ? known : block::WriteMark{}));
  return extents_.send_next(target_features_);
}

void ControlClient::on_message(const Control& message) {
  if (message.step == Step::kGrown) return on_grown(message);
  if (extents_.take_reply(message)) return;
  if (marks_.awaits(message)) {
    if (const Result<> taken = marks_.take_reply(message); !taken) fail_attempt(taken.error());
    return;
  }
  if (!awaits(message.step) || message.sequence != step_sequence_) {
    return log(config_.disk.log, LogLevel::kDebug, "dropped a late reply to the {} from {}",
               protocol::name_of(message.step), address_.target);
  }
  if (message.status != Errc::kOk) return on_refused({message.status, printable(message.text)});
  switch (message.step) {
    case Step::kQuery: return on_volume(message);
    case Step::kMark: return on_mark(message);
    case Step::kAttach: return on_attached(message);
    case Step::kDrain: return begin_step(claim_.detach_request(has_history_, closing_));
    case Step::kDetach: return closing_ ? end({Errc::kCancelled, "the disk was closed"}) : query();
    default: return;
  }
}

void ControlClient::on_volume(const Control& reply) {
  volume_ = reply.body_as<protocol::VolumeDescriptor>().value_or(protocol::VolumeDescriptor{});
  if (const auto checked = protocol::check(volume_); !checked) return fail_attempt(checked.error());
  if (protocol::is_volume_name(reply.text)) volume_name_ = reply.text;
  const char* mismatch =
      volume_mismatch(volume_, address_.to_string(),
                      {status_.last_path(), flush_tracker_.identity(), state_.volume()});
  if (mismatch == nullptr) return attach();
  fail_attempt(
      make_error(
          Errc::kDataLost, "the volume is not the one that was open ({}); {} to use it", mismatch,
          status_.has_attached() ? config_.session.new_volume_remedy : "give only its address"),
      true);
}

void ControlClient::on_mark(const Control& reply) {
  const auto mark = parse_mark(reply);
  if (!mark) return fail_attempt(mark.error());
  if (config_.disk.snapshot) return on_snapshot_mark(*mark);
  claim_.note_mark(*mark);
  attach();
}

void ControlClient::on_snapshot_mark(const block::WriteMark& mark) {
  const std::optional<Control> attached = std::exchange(unconfirmed_, std::nullopt);
  if (!attached) {
    moment_.note_first_mark(mark);
    return attach();
  }
  const Result<> confirmed = moment_.confirm(mark);
  confirmed ? on_attached(*attached) : lose_snapshot(confirmed.error());
}

bool ControlClient::accept_snapshot(const Control& reply) {
  const Result<bool> is_same = moment_.note_attached(reply, volume_);
  if (!is_same) {
    fail_attempt(is_same.error());
  } else if (!*is_same) {
    unconfirmed_ = reply;
    begin_step(mark_request());
  } else {
    volume_.size_bytes = moment_.size_bytes();
    volume_.flags = volume_.flags | protocol::VolumeDescriptor::kReadOnly;
  }
  return is_same.value_or(false);
}

void ControlClient::lose_snapshot(const Error& cause) {
  end(make_error(Errc::kDataLost,
                 "cannot go on with {}: the snapshot ended with the connection, and {}; open the "
                 "disk anew to read a later one",
                 address_.to_string(), cause.message));
}

void ControlClient::on_attached(const Control& reply) {
  const auto attached = reply.body_as<protocol::Attached>();
  if (!attached || attached->session == 0) {
    return fail_attempt({Errc::kProtocol, "the target's answer to the attach is malformed"});
  }
  if (config_.disk.snapshot && !accept_snapshot(reply)) return;
  const auto inheritance =
      reply.appended_to<protocol::Attached, protocol::InheritedState>().value_or(
          protocol::InheritedState{});
  const CacheEpoch epoch = flush_tracker_.note_attach(
      volume_.identity, {attached->generation, attached->boot, attached->failed_syncs,
                         inheritance.record, inheritance.flags});
  claim_.note_attached();
  status_.note_attach({address_.to_string(), volume_.identity, volume_name_},
                      attached->generation != 0, claim_.options().read_since,
                      fails_fast() ? paths_.failures() : std::nullopt);
  paths_.note_success();
  enter(Phase::kAttached, kStableAfter);
  // The queues connect to the address that this connection reached, without a name lookup.
  const auto target = link_.numeric_address().value_or(address_.target);
  const bool shared = (volume_.flags & protocol::VolumeDescriptor::kShared) != 0;
  state_.publish({{attached->session}, target, epoch, shared, key_in_use_}, volume_);
  if (std::exchange(claim_awaited_, false))
    state_.answer_claim(ClaimRequestId{claim_requests_}, {});
  status_.notify_change();
}

void ControlClient::on_grown(const Control& notice) {
  if (phase_ != Phase::kAttached) return;  // The next query brings the size.
  if (config_.disk.snapshot) return;
  const auto size_bytes = parse_grown_size(notice, volume_);
  if (!size_bytes) return fail_attempt(size_bytes.error());
  if (*size_bytes <= volume_.size_bytes) return;
  volume_.size_bytes = *size_bytes;
  state_.grow(*size_bytes);
  status_.notify_change();
}

void ControlClient::on_refused(const Error& error) {
  if (step_ == Step::kAttach && on_attach_refused(error)) return;
  if (config_.disk.snapshot && status_.has_attached() &&
      (error.code == Errc::kUnsupported || error.code == Errc::kNoSpace)) {
    return lose_snapshot(error);
  }
  // The target's only volume may have another name by now. Its identity is checked in any case.
  if (step_ == Step::kQuery && error.code == Errc::kNotFound && volume_name_ != address_.volume) {
    volume_name_.clear();
    return begin_step({.step = Step::kQuery});
  }
  // The other paths would lead to the same writer.
  if (error.code == Errc::kBusy && fails_fast()) {
    return end(fail(error, "cannot attach to {}", address_.to_string()).value());
  }
  const bool unknown = error.code == Errc::kNotFound || error.code == Errc::kInvalidArgument;
  fail_attempt(error, unknown && !status_.has_attached());
}

bool ControlClient::on_attach_refused(const Error& error) {
  switch (claim_.note_refusal(error.code, claim_awaited_)) {
    case ClaimPolicy::Refusal::kFailure: return false;
    case ClaimPolicy::Refusal::kAwaitSource: {
      Error cause = make_error(Errc::kFenced, "cannot go on with {}: {}", address_.to_string(),
                               error.message);
      if (const auto delay = claim_.retry_delay(error.code, now_)) {
        disconnect();
        state_.unpublish(std::move(cause));
        enter(Phase::kBackingOff, *delay);
      } else {
        end(std::move(cause));
      }
      return true;
    }
    case ClaimPolicy::Refusal::kYielded:
      log(config_.disk.log, LogLevel::kInfo, "{} while this client was paused", error.message);
      break;
    case ClaimPolicy::Refusal::kDenied:
      claim_awaited_ = false;
      state_.answer_claim(ClaimRequestId{claim_requests_},
                          fail(error, "cannot write to {}", address_.to_string()));
      status_.notify_change();
  }
  attach();
  return true;
}

void ControlClient::fail_attempt(const Error& error, bool permanent) {
  const bool was_attached = phase_ == Phase::kAttached;
  Error cause = make_error(error.code, "{} {}: {}", was_attached ? "lost" : "cannot attach to",
                           address_.to_string(), error.message);
  if (closing_ || error.code == Errc::kFenced) return end(std::move(cause));
  permanent |= !status_.has_attached() &&
               (error.code == Errc::kUnsupported || error.code == Errc::kProtocol);
  // After a redirect, the failure belongs to none of the present paths.
  const bool is_new = redirected_ || paths_.note_failure(cause, permanent);
  Error all = paths_.failures().value_or(cause);
  if (paths_.all_failed_permanently() || (fails_fast() && paths_.all_failed())) {
    return end(std::move(all));
  }

  disconnect();
  status_.note_failure(all.message);
  state_.unpublish(std::move(all));
  if (is_new && !fails_fast()) {
    // The target disconnects a paused guest's source when the guest continues elsewhere.
    const bool expected = was_attached && claim_.options().access == AttachOptions::Access::kPause;
    status_.log_retry(cause, expected ? LogLevel::kInfo : LogLevel::kWarning);
    status_.notify_change();
  }
  enter(Phase::kBackingOff, redirected_ ? Duration() : paths_.back_off(error.code, was_attached));
}

void ControlClient::end(Error error) {
  disconnect();
  enter(Phase::kClosed, Duration::max());
  const bool abandoned = state_.path_status().ended != Errc::kOk;
  if (!closing_ && !abandoned && status_.has_attached()) {
    log(config_.disk.log, LogLevel::kError, "{}", error.message);
  }
  state_.end(std::move(error));
  status_.notify_change();
}

void ControlClient::disconnect() {
  unconfirmed_.reset();
  marks_.note_disconnect();
  extents_.note_disconnect();
  moment_.note_disconnect();
  link_.abort();
}

}  // namespace farblock::initiator::native
