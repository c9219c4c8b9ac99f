#include "fabric/core/connection.h"

namespace farblock::fabric::detail {
namespace {

using wire::Type;

Handler& null_handler() {
  // Never destroyed: workers on other threads may outlive main().
  static auto* const handler = new Handler;
  return *handler;
}

}  // namespace

Result<> check(const EndpointOptions& options) {
  if (options.private_data.size() > kMaxPrivateDataBytes) {
    return fail(Errc::kInvalidArgument, "{} bytes of private data are too many; send at most {}",
                options.private_data.size(), kMaxPrivateDataBytes);
  }
  if (options.depth == 0 || options.depth > kMaxDepth) {
    return fail(Errc::kInvalidArgument, "the depth cannot be {}; choose from 1 to {}",
                options.depth, kMaxDepth);
  }
  if (options.timeout.count() <= 0) {
    return fail(Errc::kInvalidArgument, "the timeout must be at least 1 ms");
  }
  return {};
}

Result<Address> parse_for(const Domain& domain, std::string_view address) {
  auto parsed = Address::parse(address);
  if (parsed && parsed->scheme != domain.scheme()) {
    return fail(Errc::kInvalidArgument,
                "a {} worker cannot use '{}'; open a domain for that address", domain.scheme(),
                printable(address));
  }
  return parsed;
}

Connection::Connection(WorkerState& worker, std::uint64_t id)
    : ConnectionState(worker, id, null_handler()) {}

void Connection::configure(Handler& handler, const EndpointOptions& options) {
  handler_ = &handler;
  own_data_.assign(options.private_data.begin(), options.private_data.end());
  options_ = options;
  options_.private_data = own_data_;
  options_.timeout = std::min(options.timeout, kMaxWait);
  options_.keep_alive = std::min(options.keep_alive, kMaxWait);
  options_.unexpected_bytes = std::max(options.unexpected_bytes, wire::kMinUnexpectedBytes);
  send_queue.set_depth(options.depth);
  worker_.expect_deadline(options_.timeout);
  if (options.keep_alive.count() > 0) worker_.expect_deadline(options_.keep_alive);
}

bool Connection::accept(Handler& handler, const EndpointOptions& options) {
  if (!handshake.accept()) return false;
  configure(handler, options);
  // Set before the greeting is sent, because a failure to send it ends the connection.
  phase_ = Phase::kOpen;
  handshake.send_greeting(Type::kWelcome);
  open();
  return true;
}

void Connection::open() {
  connect_unreported_ = true;
  schedule();
  if (!alive()) return;
  phase_ = Phase::kOpen;
  deadline_ = TimePoint::max();
  deadline_length_ = Duration::max();
  if (closing_) set_deadline(options_.timeout);
  // Both ends compute the same limit.
  const std::uint32_t window_bytes = std::min(peer_.unexpected_bytes, options_.unexpected_bytes);
  inline_bytes_ = std::min<std::size_t>(limits_.frame_payload_bytes,
                                        window_bytes / 2 - wire::kMessageOverheadBytes);
  rkeys.start();
  send_queue.start(peer_.unexpected_bytes);
}

bool Connection::on_handshake_frame(const wire::Prefix& prefix, Bytes fields, Bytes payload) {
  const auto outcome = handshake.on_frame(prefix, fields, payload);
  if (outcome == ConnectionHandshake::Outcome::kWelcomed) {
    open();
    report_connected();
  }
  return outcome != ConnectionHandshake::Outcome::kMalformed;
}

void Connection::on_frame(Bytes head, Bytes payload) {
  ++frames_received_;
  if (connect_unreported_) report_connected();
  if (!alive() || handshake.redialing()) return;
  const auto prefix = take<wire::Prefix>(head);
  if (!prefix) return fail_for_violation("it sent an empty frame");
  if (!dispatch(*prefix, head, payload)) {
    fail_for_violation(fmt::format("its frame of type {} is malformed or out of place",
                                   static_cast<int>(prefix->type)));
  }
}

void Connection::on_peer_failure(Errc code, Bytes reason) {
  // Callers act on the code, so an unauthenticated peer may not choose it.
  const bool unauthenticated =
      phase_ == Phase::kAdopted || (authenticator_ && !authenticator_->authenticated());
  if (code == Errc::kOk || (unauthenticated && code != Errc::kNoResources)) code = Errc::kRefused;
  if (phase_ == Phase::kAdopted) code = Errc::kProtocol;
  fail(code, printable(text_of(reason), kMaxReasonBytes));
}

[[gnu::always_inline]] inline bool Connection::dispatch(const wire::Prefix& prefix, Bytes fields,
                                                        Bytes payload) {
  if (prefix.type == Type::kFailure) {
    on_peer_failure(errc_from_wire(prefix.value), payload);
    return true;
  }
  if (phase_ < Phase::kOpen) return on_handshake_frame(prefix, fields, payload);
  switch (prefix.type) {
    case Type::kSend:
    case Type::kTagged:
    case Type::kActive: return matcher.on_message(prefix, fields, payload);
    case Type::kPulled: return matcher.on_pulled(prefix.value, payload);
    case Type::kPull:
    case Type::kTaken: return send_queue.rendezvous.on_frame(prefix, fields);
    case Type::kCredit:
    case Type::kPause:
    case Type::kDenied:
    case Type::kReadData:
    case Type::kFlushed:
    case Type::kSettled: return send_queue.on_frame(prefix, payload);
    case Type::kOldValue: return send_queue.on_old_value(prefix.value, fields);
    case Type::kGrant:
    case Type::kDeny:
    case Type::kRevoke: schedule(); return rkeys.on_frame(prefix, fields, payload);
    case Type::kImmediate: {
      const auto length = take<wire::Named>(fields);
      const auto region = take<wire::Named>(fields);
      if (region && exports.has_dropped_write_to(region->id)) return true;
      if (length) on_immediate(prefix.value, length->id);
      return length.has_value();
    }
    case Type::kPing: control_frames.send({Type::kPong}); return true;
    case Type::kPong: return true;
    case Type::kBye:
      keeps_messages_ = !closing_ && !serves_pool_;
      end(Errc::kDisconnected);
      return true;
    default: return exports.on_frame(prefix, fields, payload);
  }
}

std::byte* Connection::payload_destination(Bytes head, std::size_t payload_bytes) {
  const auto prefix = take<wire::Prefix>(head);
  if (!prefix || !alive() || phase_ < Phase::kOpen) return nullptr;
  switch (prefix->type) {
    case Type::kWrite: return exports.payload_destination(head, payload_bytes);
    case Type::kReadData: return send_queue.payload_destination(prefix->value, payload_bytes);
    case Type::kPulled: return matcher.payload_destination(prefix->value, payload_bytes);
    default: return nullptr;
  }
}

std::optional<std::span<std::byte>> Connection::look_ahead(Bytes head, std::size_t payload_bytes) {
  const auto prefix = take<wire::Prefix>(head);
  if (!prefix || !alive()) return std::nullopt;
  if (prefix->type == Type::kActive && payload_bytes == 0) return std::span<std::byte>();
  if (prefix->type == Type::kReadData) return send_queue.look_ahead(prefix->value, payload_bytes);
  if (prefix->type != Type::kWrite || (prefix->flags & wire::kUnfenced) == 0) return std::nullopt;
  return exports.look_ahead(head, payload_bytes);
}

void Connection::on_immediate(std::uint32_t immediate, std::size_t size_bytes) {
  ++frames_received_;
  if (phase_ < Phase::kOpen) return fail_for_violation("it wrote before the connection was made");
  if (connect_unreported_) report_connected();
  matcher.deliver();
  if (alive()) worker_.call_user([&] { handler_->on_immediate(*this, immediate, size_bytes); });
}

void Connection::on_done(WorkId id) {
  if (end_reported_) return;
  if (SendQueue::owns(id)) {
    send_queue.on_done(id);
  } else if (id != kNoWork) {
    reinterpret_cast<PinnedPayload*>(static_cast<std::uintptr_t>(id))->release();
  }
}

void Connection::on_writable() {
  if (phase_ > Phase::kLingering || handshake.redialing()) return;
  writable_ = true;
  // A peer that keeps reading would starve our own operations, so the two take turns.
  control_frames_yielded_ = !control_frames_yielded_ && control_frames.streaming();
  if (control_frames_yielded_) {
    matcher.resume();
    send_queue.resume();
  }
  control_frames.resume();  // At once, or a later post could pass a greeting.
  schedule();
}

void Connection::on_failed(Error error) {
  writable_ = false;
  if (error.code != Errc::kAccessDenied && handshake.try_next_address()) return;
  if (phase_ == Phase::kByeSent || phase_ == Phase::kLingering) {
    end(Errc::kDisconnected);
  } else {
    fail(error.code, error.message);
  }
}

void Connection::on_drained() {
  link_state_ = LinkState::kDrained;
  schedule();
}

void Connection::abandon() {
  handler_ = &null_handler();
  stop_keeping_messages();
  // A lingering connection keeps its time to send the refusal.
  if (phase_ != Phase::kLingering) end(Errc::kCancelled);
}

void Connection::end_if_memory_is_abandoned() {
  if (!send_queue.uses_abandoned_memory() && !matcher.uses_abandoned_memory() &&
      !exports.uses_abandoned_memory()) {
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
  if (!std::exchange(end_reported_, true) && error_)
    worker_.call_user([&] { handler_->on_error(*this, *error_); });
  send_queue.fail_all(status_);
  matcher.fail_all(status_);
  worker_.call_user([&] { handler_->on_closed(*this); });
}

void Connection::serve_pool() {
  serves_pool_ = true;
  send_queue.keep_strict_order();
}

void Connection::report_connected() {
  connect_unreported_ = false;
  worker_.call_user([&] { handler_->on_connected(*this); });
}

void Connection::resume() {
  matcher.resume();
  send_queue.resume();
  if (closing_ && phase_ == Phase::kOpen && send_queue.empty() &&
      send_queue.rendezvous.count() == 0 && !matcher.fetching() && !exports.syncing()) {
    phase_ = Phase::kByeSent;
    control_frames.send({Type::kBye});
  }
}

bool Connection::service() {
  const bool link_gone = !link_ || link_state_ == LinkState::kDrained;
  if (link_gone && phase_ == Phase::kEnding && end_reported_) {
    if (waits_for_receives()) return true;
    finish();  // It stays marked as scheduled, so nothing that a handler does can queue it again.
    return false;
  }
  scheduled_ = false;
  if (connect_unreported_) report_connected();
  if (!end_reported_) {
    const bool ended = !alive();
    send_queue.deliver();
    matcher.deliver();
    end_reported_ = ended;
    if (ended && error_) worker_.call_user([&] { handler_->on_error(*this, *error_); });
  }
  if (alive() && !handshake.redialing()) {
    resume();
  } else if (link_gone && alive()) {
    link_state_ = LinkState::kInUse;
    handshake.dial_next();
  } else if (link_gone) {
    end(status_);
  } else if (phase_ != Phase::kLingering && link_state_ == LinkState::kInUse &&
             !rkeys.has_borrows()) {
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
  if (!keeps_messages_ || matcher.unreceived() == 0) return false;
  fail_operations();
  if (!keeps_messages_ || matcher.unreceived() == 0) return false;
  set_deadline(options_.timeout);
  scheduled_ = false;
  return true;
}

void Connection::fail_operations() {
  control_frames.clear();
  exports.clear();
  send_queue.fail_all(status_);
  matcher.fail_all(status_);
}

void Connection::finish() {
  keeps_messages_ = false;
  fail_operations();
  handshake.report_if_turned_away();
  worker_.call_user([&] { handler_->on_closed(*this); });
  matcher.drop_unexpected();
}

void Connection::check_timeouts(TimePoint now) {
  const Duration stalled =
      std::max({send_queue.stalled_for(now), send_queue.rendezvous.stalled_for(now),
                matcher.stalled_for(now)});
  if (stalled >= options_.timeout) {
    return fail(Errc::kTimedOut, fmt::format("an operation made no progress for {:g} s",
                                             in_seconds(options_.timeout)));
  }
  const Duration limit = options_.keep_alive;
  if (limit <= Duration::zero()) return;
  const Duration silent = silence_.since(frames_received_, now);
  if (silent < limit / 4) {
    pinged_.reset();
  } else if (!pinged_) {
    pinged_ = now;
    control_frames.send({Type::kPing});
  } else if (silent >= limit && now - *pinged_ >= limit / 2) {  // Our own pause is not its silence.
    fail(Errc::kTimedOut, fmt::format("the peer has been silent for {:g} s", in_seconds(limit)));
  }
}

Duration Connection::tick(TimePoint now) {
  if (phase_ == Phase::kRequested) handshake.refuse_if_listener_closed();
  if (now >= deadline_) {
    deadline_ = TimePoint::max();
    if (phase_ < Phase::kOpen) {
      handshake.on_timeout();
    } else if (alive()) {
      fail(Errc::kTimedOut,
           fmt::format("closing took more than {:g} s", in_seconds(deadline_length_)));
    } else {
      if (keeps_messages_) {
        log(domain().log, LogLevel::kWarning,
            "dropped {} messages of {}: no receive came in {:g} s", matcher.unreceived(),
            peer_.address, in_seconds(deadline_length_));
      }
      stop_keeping_messages();
      end(status_);
    }
  }
  if (phase_ != Phase::kOpen) {
    const Duration attempt = handshake.tick(now);
    return deadline_ == TimePoint::max() ? Duration::max() : std::min(deadline_length_, attempt);
  }
  check_timeouts(now);
  return options_.keep_alive.count() > 0 ? std::min(options_.keep_alive, options_.timeout)
                                         : options_.timeout;
}

}  // namespace farblock::fabric::detail
