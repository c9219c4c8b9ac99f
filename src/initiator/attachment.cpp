// The initiator's side of the control steps.
#include "initiator/attachment.h"

#include <algorithm>

#include "os/error.h"

namespace farblock::initiator {
namespace {

using namespace std::chrono_literals;
using protocol::Control;
using protocol::Step;

constexpr Duration kFirstPause = 1ms;
// A target that is restarting refuses at no cost, and should be found again quickly.
constexpr Duration kLongestPauseAfterRefusal = 100ms;
// Shorter than the time for which a target keeps the claim of a writer that it has lost.
constexpr Duration kLongestPause = 500ms;
// A session that ends sooner does not reset the back-off.
constexpr Duration kStableAfter = 1s;

Duration tick_period(Duration io_timeout) {
  return io_timeout == Duration::zero() ? 1s : std::clamp<Duration>(io_timeout / 32, 5ms, 1s);
}

}  // namespace

Attachment::Attachment(const Plan& plan, fabric::Worker& worker, Board& board, Ledger& ledger)
    : plan_(plan),
      worker_(worker),
      board_(board),
      ledger_(ledger),
      write_(plan.disk.writable && plan.session.claim_at_once),
      force_(plan.disk.force) {}

TimePoint Attachment::advance(TimePoint now) {
  if (closed()) return TimePoint::max();
  if (now >= next_tick_) {
    board_.tick(now);
    next_tick_ = now + tick_period(plan_.disk.io_timeout);
  }
  if (const Standing standing = board_.standing(); standing.ended != Errc::kOk) {
    end(board_.cause());
  } else if (phase_ == Phase::kAttached && standing.session == 0) {
    give_up_attempt(board_.cause());
  }
  for (;;) {
    if (limit_) deadline_ = after(now, *std::exchange(limit_, std::nullopt));
    if (now < deadline_) return std::min(deadline_, next_tick_);
    on_deadline();
  }
}

void Attachment::enter(Phase phase, Duration limit) {
  phase_ = phase;
  limit_ = limit;
}

void Attachment::on_deadline() {
  if (phase_ == Phase::kPausing) {
    connect();
  } else if (phase_ == Phase::kAttached) {
    pause_ = {};
    enter(Phase::kAttached, Duration::max());
  } else {
    give_up_attempt(make_error(Errc::kTimedOut, "the target did not answer the {} within {:g} s",
                               protocol::name_of(asked_), in_seconds(plan_.disk.control_timeout)));
  }
}

void Attachment::reattach(Intent intent, bool write) {
  intent_ = intent;
  write_ = write;
  if (phase_ == Phase::kAttached) {
    leave();
  } else if (phase_ == Phase::kAsking && asked_ == Step::kAttach) {
    disconnect();  // Its answer would be to the former intent.
    enter(Phase::kPausing, {});
  }
}

void Attachment::close() {
  closing_ = true;
  if (phase_ == Phase::kAttached) {
    leave();
  } else if (phase_ != Phase::kAsking || asked_ < Step::kDrain) {
    end({Errc::kCancelled, "the disk was closed"});
  }
}

void Attachment::connect() {
  protocol::Hello hello;
  hello.role = static_cast<std::uint16_t>(protocol::Role::kControl);
  fabric::ConnectOptions options;
  options.timeout = plan_.disk.control_timeout;
  options.endpoint.private_data = bytes_of(hello);
  options.endpoint.depth = 8;
  options.endpoint.timeout = plan_.disk.control_timeout;
  options.endpoint.keep_alive = plan_.disk.control_timeout;
  const auto endpoint = worker_.connect(address().target, *this, options);
  if (!endpoint) return give_up_attempt(endpoint.error());
  endpoint_ = *endpoint;
  enter(Phase::kConnecting, Duration::max());  // The fabric keeps this deadline.
}

void Attachment::ask(Control request) {
  asked_ = request.step;
  request.sequence = ++sequence_;
  enter(Phase::kAsking, plan_.disk.control_timeout);
  const std::vector<std::byte>& payload = sending_[sequence_] = request.payload();
  const Errc sent = endpoint_->send_active(
      bytes_of(request.head()), fabric::Slice(payload.data(), payload.size()), {sequence_});
  if (sent == Errc::kOk) return;
  sending_.erase(sequence_);
  give_up_attempt(
      make_error(sent, "cannot send the {}: {}", protocol::name_of(asked_), describe(sent)));
}

void Attachment::query() { ask({.step = Step::kQuery, .text = address().volume}); }

void Attachment::attach() {
  using protocol::Attach;
  const std::uint32_t flags = (write_ ? Attach::kWrite : 0) |
                              (write_ && force_ ? Attach::kForce : 0) |
                              (has_attached_ ? Attach::kAgain : 0);
  Control request{.step = Step::kAttach, .text = plan_.disk.name};
  request.set_body(Attach{plan_.instance, write_ ? ledger_.generation() : 0, flags, 0});
  ask(std::move(request));
}

void Attachment::leave() {
  board_.retract({Errc::kBusy, "the session is being renewed"});
  ask({.step = Step::kDrain});
}

void Attachment::on_connected(fabric::Endpoint& endpoint) {
  if (&endpoint != endpoint_) return;
  if (const auto hello = protocol::parse_hello(endpoint.peer_data()); !hello) {
    return give_up_attempt(hello.error());
  }
  query();
}

void Attachment::on_completion(fabric::Endpoint& /*endpoint*/,
                               const fabric::Completion& completion) {
  sending_.erase(completion.context);
}

void Attachment::on_message(fabric::Endpoint& endpoint, fabric::Message& message) {
  if (&endpoint != endpoint_) return;
  const auto reply = Control::parse(message.header(), message.payload());
  if (!reply) return give_up_attempt(reply.error());
  if (phase_ != Phase::kAsking || reply->sequence != sequence_ || reply->step != asked_) {
    return log(plan_.disk.log, LogLevel::kDebug, "dropped a late reply to the {} from {}",
               protocol::name_of(reply->step), address().target);
  }
  on_reply(*reply);
}

void Attachment::on_error(fabric::Endpoint& endpoint, const Error& error) {
  if (&endpoint == endpoint_) give_up_attempt(error);
}

void Attachment::on_closed(fabric::Endpoint& endpoint) {
  if (&endpoint != endpoint_) return;
  endpoint_ = nullptr;
  give_up_attempt({Errc::kDisconnected, "the target closed the connection"});
}

void Attachment::on_reply(const Control& reply) {
  if (reply.status != Errc::kOk) return on_refused({reply.status, printable(reply.text)});
  switch (reply.step) {
    case Step::kQuery: return on_facts(reply);
    case Step::kAttach: return on_attached(reply);
    case Step::kDrain: return ask({.step = Step::kDetach});
    case Step::kDetach: return closing_ ? end({Errc::kCancelled, "the disk was closed"}) : query();
    default: return;
  }
}

void Attachment::on_facts(const Control& reply) {
  facts_ = reply.body_as<protocol::VolumeFacts>().value_or(protocol::VolumeFacts{});
  if (const auto checked = protocol::check(facts_); !checked) {
    return give_up_attempt(checked.error());
  }
  const protocol::VolumeFacts known = board_.facts();
  const std::uint64_t identity = ledger_.identity();
  const char* change = nullptr;
  if (identity != 0 && facts_.identity != identity) {
    change = "a new RAM volume or a replaced file";
  } else if (known.size_bytes != 0 && (facts_.size_bytes < known.size_bytes ||
                                       facts_.block_size_bytes != known.block_size_bytes)) {
    change = "it has shrunk or has another block size";
  }
  if (change == nullptr) return attach();
  give_up_attempt(make_error(
      Errc::kDataLost, "the volume is not the one that was open ({}); open the disk anew to use it",
      change));
}

void Attachment::on_attached(const Control& reply) {
  const auto attached = reply.body_as<protocol::Attached>();
  if (!attached || attached->session == 0) {
    return give_up_attempt({Errc::kProtocol, "the target's answer to the attach is malformed"});
  }
  const Era era = ledger_.note_attach(facts_.identity, *attached);
  const bool shared = (facts_.flags & protocol::VolumeFacts::kShared) != 0;
  if (write_) force_ = false;  // A volume is taken by force once, and never taken back.
  failures_ = wrong_volumes_ = 0;
  enter(Phase::kAttached, kStableAfter);
  board_.publish({attached->session, address().target, era, shared}, facts_);
  if (intent_) board_.settle(*std::exchange(intent_, std::nullopt), {});
  if (has_attached_ && present_ == false) {
    log(plan_.disk.log, LogLevel::kInfo, "attached to {} again", address().to_string());
  }
  has_attached_ = true;
  report_presence(nullptr);
}

void Attachment::on_refused(const Error& error) {
  const bool claim_refused = asked_ == Step::kAttach && write_ && intent_ &&
                             (error.code == Errc::kBusy || error.code == Errc::kReadOnly);
  if (!claim_refused) return give_up_attempt(error);
  board_.settle(*std::exchange(intent_, std::nullopt),
                fail(error, "cannot write to {}", address().to_string()));
  write_ = false;
  attach();
}

void Attachment::give_up_attempt(const Error& error) {
  const bool was_attached = phase_ == Phase::kAttached;
  Error cause = make_error(error.code, "{} {}: {}", was_attached ? "lost" : "cannot attach to",
                           address().to_string(), error.message);
  if (!was_attached) ++failures_;
  wrong_volumes_ = error.code == Errc::kDataLost ? wrong_volumes_ + 1 : 0;
  const std::size_t paths = plan_.addresses.size();
  const bool impatient = !has_attached_ && !plan_.session.wait_for_target;
  if (closing_ || error.code == Errc::kFenced || wrong_volumes_ == paths ||
      (impatient && failures_ == paths)) {
    return end(std::move(cause));
  }

  disconnect();
  board_.retract(cause);
  if (present_ != false && !impatient) {
    log(plan_.disk.log, LogLevel::kWarning, "{}; trying again", cause.message);
    report_presence(&cause);
  }
  if (!was_attached) path_ = (path_ + 1) % paths;
  if (failures_ % paths != 0) return enter(Phase::kPausing, {});
  const bool refused = error.code == Errc::kRefused || error.code == Errc::kDisconnected;
  const Duration longest = refused ? kLongestPauseAfterRefusal : kLongestPause;
  enter(Phase::kPausing, std::min(pause_, longest));
  pause_ = std::clamp(pause_ * 2, kFirstPause, kLongestPause);
}

void Attachment::end(Error error) {
  disconnect();
  enter(Phase::kClosed, Duration::max());
  const bool abandoned = board_.standing().ended != Errc::kOk;
  if (!closing_ && !abandoned) {
    if (has_attached_) log(plan_.disk.log, LogLevel::kError, "{}", error.message);
    report_presence(&error);
  }
  board_.end(std::move(error));
}

void Attachment::disconnect() {
  if (endpoint_ != nullptr) std::exchange(endpoint_, nullptr)->abort();
}

void Attachment::report_presence(const Error* cause) {
  const bool present = cause == nullptr;
  if (std::exchange(present_, present) != present && plan_.session.on_presence) {
    plan_.session.on_presence(cause);
  }
}

}  // namespace farblock::initiator
