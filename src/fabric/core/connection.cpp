// An open connection: routing its frames, watching its deadlines, and ending it.
#include "fabric/core/connection.h"

#include "os/memory/bus_guard.h"

namespace farblock::fabric::detail {
namespace {

using wire::Type;

constexpr std::chrono::milliseconds kLinger = std::chrono::seconds(1);
constexpr std::size_t kMaxReasonBytes = 1024;

Handler& nobody() {
  // Never destroyed: workers on other threads may outlive main().
  static auto* const handler = new Handler;
  return *handler;
}

}  // namespace

Connection::Connection(WorkerState& worker, std::uint64_t id)
    : worker_(worker), ref_{worker.mailbox, &worker, id}, handler_(&nobody()) {}

Connection::~Connection() { leave_lobby(); }

void Connection::set_deadline(std::chrono::milliseconds length) {
  deadline_length_ = std::clamp(length, {}, kMaxWait);
  deadline_ = worker_.provider->now() + deadline_length_;
  worker_.expect_deadline(deadline_length_);
}

void Connection::on_frame(Bytes head, Bytes payload) {
  ++frames_heard_;
  if (unannounced_) announce();
  if (!alive() || redial_) return;
  const auto prefix = take<wire::Prefix>(head);
  if (!prefix) return violated("it sent an empty frame");
  if (!dispatch(*prefix, head, payload)) {
    violated(fmt::format("its frame of type {} is malformed or out of place",
                         static_cast<int>(prefix->type)));
  }
}

void Connection::on_peers_failure(Errc code, Bytes reason) {
  // Callers act on the code, so a peer that has proved nothing does not get to choose it.
  const bool stranger =
      state_ == State::kAdopted || (authenticator_ && !authenticator_->authenticated());
  if (code == Errc::kOk || (stranger && code != Errc::kNoResources)) code = Errc::kRefused;
  if (state_ == State::kAdopted) code = Errc::kProtocol;
  dial_ = {};
  fail(code, printable(text_of(reason), kMaxReasonBytes));
}

[[gnu::always_inline]] inline bool Connection::dispatch(const wire::Prefix& prefix, Bytes fields,
                                                        Bytes payload) {
  if (prefix.type == Type::kFailure) {
    on_peers_failure(errc_from_wire(prefix.value), payload);
    return true;
  }
  if (state_ < State::kOpen) {
    return prefix.type == Type::kProof ? on_proof(fields) : on_greeting(prefix, fields, payload);
  }
  switch (prefix.type) {
    case Type::kSend:
    case Type::kTagged:
    case Type::kActive: return inbox.on_message(prefix, fields, payload);
    case Type::kPulled: return inbox.on_pulled(prefix.value, payload);
    case Type::kPull:
    case Type::kTaken: return offers.on_frame(prefix, fields);
    case Type::kCredit:
    case Type::kPause:
    case Type::kDenied:
    case Type::kReadData:
    case Type::kFlushed:
    case Type::kSettled: return ops.on_frame(prefix, payload);
    case Type::kGrant:
    case Type::kDeny:
    case Type::kRevoke: schedule(); return keys.on_frame(prefix, fields, payload);
    case Type::kImmediate: {
      const auto length = take<wire::Named>(fields);
      const auto region = take<wire::Named>(fields);
      if (region && grants.has_dropped_write_to(region->id)) return true;
      if (length) on_immediate(prefix.value, length->id);
      return length.has_value();
    }
    case Type::kPing: outbox.send({Type::kPong}); return true;
    case Type::kPong: return true;
    case Type::kBye:
      keeps_messages_ = !closing_ && !serves_pool_;
      end(Errc::kDisconnected);
      return true;
    default: return grants.on_frame(prefix, fields, payload);
  }
}

std::byte* Connection::payload_destination(Bytes head, std::size_t payload_bytes) {
  const auto prefix = take<wire::Prefix>(head);
  if (!prefix || !alive() || state_ < State::kOpen) return nullptr;
  switch (prefix->type) {
    case Type::kWrite: return grants.payload_destination(head, payload_bytes);
    case Type::kReadData: return ops.payload_destination(prefix->value, payload_bytes);
    case Type::kPulled: return inbox.payload_destination(prefix->value, payload_bytes);
    default: return nullptr;
  }
}

void Connection::on_immediate(std::uint32_t immediate, std::size_t size_bytes) {
  ++frames_heard_;
  if (state_ < State::kOpen) return violated("it wrote before the connection was made");
  if (unannounced_) announce();
  inbox.deliver();
  if (alive()) worker_.call_user([&] { handler_->on_immediate(*this, immediate, size_bytes); });
}

void Connection::on_done(WorkId id) {
  if (reported_) return;
  if (SendQueue::owns(id)) {
    ops.on_done(id);
  } else if (id != kNoWork) {
    reinterpret_cast<Lender*>(static_cast<std::uintptr_t>(id))->release();
  }
}

void Connection::on_writable() {
  if (state_ > State::kLingering || redial_) return;
  writable_ = true;
  // A peer that keeps reading would keep the outbox full for ever, so the two take turns.
  outbox_waited_ = !outbox_waited_ && outbox.streaming();
  if (outbox_waited_) {
    inbox.pump();
    ops.pump();
  }
  outbox.pump();  // At once, or a later post could pass a greeting.
  schedule();
}

void Connection::on_failed(Error error) {
  writable_ = false;
  if (state_ == State::kConnecting && !dial_.places.empty() && error.code != Errc::kAccessDenied) {
    redial_ = true;
    schedule();
  } else if (state_ == State::kLeaving || state_ == State::kLingering) {
    end(Errc::kDisconnected);
  } else {
    fail(error.code, error.message);
  }
}

void Connection::on_drained() {
  link_state_ = LinkState::kDrained;
  schedule();
}

void Connection::end(Errc status, std::optional<Error> error, State next) {
  if (alive()) {
    status_ = status;
    error_ = std::move(error);
    if (request_) std::exchange(request_, nullptr)->connection = nullptr;
  }
  state_ = std::max(state_, next);
  writable_ = writable_ && state_ == State::kLingering;
  schedule();
}

void Connection::fail(Errc code, std::string_view why) {
  if (!alive()) return;
  const char* what = "lost the connection with";
  if (state_ == State::kConnecting) what = "cannot connect to";
  if (state_ == State::kAdopted && code != Errc::kDisconnected) what = "turned away";
  Error error = make_error(code, "{} {}: {}", what, peer_address_, why);
  // Nobody has a handler on it yet.
  if (listener_) {
    log(domain().log, code == Errc::kDisconnected ? LogLevel::kDebug : LogLevel::kWarning, "{}",
        error.message);
  }
  end(code, std::move(error));
}

[[gnu::noinline]] bool Connection::can_read(std::span<const Slice> payload) {
  for (const Slice& slice : payload) {
    if (os::pages_present({slice.data, slice.size_bytes}, false)) continue;
    fail(Errc::kIo, fmt::format("a page of the memory that was to be sent is missing: {}",
                                os::why_missing(slice.data)));
    return false;
  }
  return true;
}

void Connection::linger(const Error& error) {
  if (!alive()) return;
  const bool stranger = state_ == State::kAdopted;
  const Error ours =
      make_error(error.code, "{} {}: {}", stranger ? "turned away" : "ended the connection with",
                 peer_address_, error.message);
  if (stranger) log(domain().log, LogLevel::kWarning, "{}", ours.message);
  end(error.code, ours, State::kLingering);
  set_deadline(kLinger);
}

void Connection::refuse(const Error& error) {
  if (!alive()) return;
  linger(error);
  reason_ = error.message.substr(0, kMaxReasonBytes);
  outbox.send({.type = Type::kFailure, .value = static_cast<std::uint32_t>(error.code)}, {},
              bytes_of_text(reason_));
}

void Connection::violated(std::string_view how) {
  fail(Errc::kProtocol, fmt::format("the peer broke the fabric's protocol: {}", how));
}

void Connection::abandon() {
  handler_ = &nobody();
  stop_keeping_messages();
  // A refusal that has reached the link is given its moment.
  if (state_ != State::kLingering) end(Errc::kCancelled);
}

void Connection::end_if_memory_is_abandoned() {
  if (!ops.uses_abandoned_memory() && !offers.uses_abandoned_memory() &&
      !inbox.uses_abandoned_memory() && !grants.uses_abandoned_memory()) {
    return;
  }
  fail(Errc::kInvalidArgument,
       "a Region was destroyed while operations still used its memory; destroy it only after "
       "withdraw() has said kOk");
  if (link_ && link_state_ == LinkState::kInUse) link_->drop_work();
}

void Connection::end_in_child() {
  end(Errc::kDisconnected, os::inherited_error("Endpoint"));
  keeps_messages_ = false;
  if (!std::exchange(reported_, true) && error_)
    worker_.call_user([&] { handler_->on_error(*this, *error_); });
  ops.fail_all(status_);
  offers.fail_all(status_);
  inbox.fail_all(status_);
  worker_.call_user([&] { handler_->on_closed(*this); });
}

void Connection::serve_pool() {
  serves_pool_ = true;
  ops.keep_strict_order();
}

void Connection::announce() {
  unannounced_ = false;
  worker_.call_user([&] { handler_->on_connected(*this); });
}

void Connection::close_gracefully() {
  stop_keeping_messages();
  if (!takes_posts()) return;
  closing_ = true;
  if (state_ == State::kOpen) set_deadline(options_.timeout);
  schedule();
}

void Connection::pump() {
  inbox.pump();
  ops.pump();
  if (closing_ && state_ == State::kOpen && ops.empty() && offers.count() == 0 &&
      !inbox.fetching() && !grants.syncing()) {
    state_ = State::kLeaving;
    outbox.send({Type::kBye});
  }
}

bool Connection::service() {
  const bool link_gone = !link_ || link_state_ == LinkState::kDrained;
  if (link_gone && state_ == State::kEnding && reported_) {
    if (waits_for_receives()) return true;
    finish();  // It stays marked as scheduled, so nothing that a handler does can queue it again.
    return false;
  }
  scheduled_ = false;
  if (unannounced_) announce();
  if (!reported_) {
    const bool ended = !alive();
    ops.deliver();
    offers.deliver();
    inbox.deliver();
    reported_ = ended;
    if (ended && error_) worker_.call_user([&] { handler_->on_error(*this, *error_); });
  }
  if (alive() && !redial_) {
    pump();
  } else if (link_gone && alive()) {
    redial_ = false;
    link_state_ = LinkState::kInUse;
    dial_next();
  } else if (link_gone) {
    end(status_);
  } else if (state_ != State::kLingering && link_state_ == LinkState::kInUse && !keys.lent()) {
    link_state_ = LinkState::kClosed;
    worker_.provider->submit();
    link_->close();
  }
  return true;
}

void Connection::stop_keeping_messages() {
  if (std::exchange(keeps_messages_, false)) schedule();
}

bool Connection::waits_for_receives() {
  if (!keeps_messages_ || inbox.unreceived() == 0) return false;
  fail_operations();
  if (!keeps_messages_ || inbox.unreceived() == 0) return false;
  set_deadline(options_.timeout);
  scheduled_ = false;
  return true;
}

void Connection::fail_operations() {
  outbox.clear();
  grants.clear();
  ops.fail_all(status_);
  offers.fail_all(status_);
  inbox.fail_all(status_);
}

void Connection::finish() {
  keeps_messages_ = false;
  fail_operations();
  report_turned_away();
  worker_.call_user([&] { handler_->on_closed(*this); });
  inbox.drop_unexpected();
}

void Connection::watch(TimePoint now) {
  const Duration stalled = std::max({ops.stall(now), offers.stall(now), inbox.stall(now)});
  if (stalled >= options_.timeout) {
    return fail(Errc::kTimedOut, fmt::format("an operation made no progress for {:g} s",
                                             in_seconds(options_.timeout)));
  }
  const Duration limit = options_.keep_alive;
  if (limit <= Duration::zero()) return;
  const Duration silent = silence_.since(frames_heard_, now);
  if (silent < limit / 4) {
    pinged_.reset();
  } else if (!pinged_) {
    pinged_ = now;
    outbox.send({Type::kPing});
  } else if (silent >= limit && now - *pinged_ >= limit / 2) {  // Our own pause is not its silence.
    fail(Errc::kTimedOut, fmt::format("the peer has been silent for {:g} s", in_seconds(limit)));
  }
}

Duration Connection::tick(TimePoint now) {
  if (state_ == State::kRequested && listener_->closed)
    refuse({Errc::kRefused, "the listener closed"});
  if (now >= deadline_) {
    deadline_ = TimePoint::max();
    if (state_ < State::kOpen) {
      on_handshake_timeout();
    } else if (alive()) {
      fail(Errc::kTimedOut,
           fmt::format("closing took more than {:g} s", in_seconds(deadline_length_)));
    } else {
      if (keeps_messages_) {
        log(domain().log, LogLevel::kWarning,
            "dropped {} messages of {}: no receive came in {:g} s", inbox.unreceived(),
            peer_address_, in_seconds(deadline_length_));
      }
      stop_keeping_messages();
      end(status_);
    }
  }
  if (state_ == State::kConnecting && now >= dial_.move_on_at) move_on_from_silent_place();
  if (state_ != State::kOpen) {
    return deadline_ == TimePoint::max() ? Duration::max()
                                         : std::min(deadline_length_, dial_.share);
  }
  watch(now);
  return options_.keep_alive.count() > 0 ? std::min(options_.keep_alive, options_.timeout)
                                         : options_.timeout;
}

}  // namespace farblock::fabric::detail
