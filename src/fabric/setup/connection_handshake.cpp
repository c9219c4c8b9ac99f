#include "fabric/setup/connection_handshake.h"

#include "fabric/core/internals.h"
#include "os/socket/resolver.h"

namespace farblock::fabric::detail {

using farblock::detail::KeyInternals;
using wire::Type;

void ConnectionHandshake::connect(const Address& address,
                                  const std::optional<os::IpAddress>& source,
                                  const ConnectOptions& options) {
  connection_.set_deadline(options.timeout);
  connection_.peer_.client_id = options.client_id;
  connection_.peer_.address = printable(address.to_string(), 256);
  dial_.source = source;
  if (options.key) {
    connection_.authenticator_ = std::make_unique<PskAuthenticator>(address.scheme, *options.key);
  }
  if (address.host.empty()) {
    dial_.addresses = {{.path = address.path}};
    return dial_next();
  }
  if (const auto ip = os::parse_ip(address.host, address.port)) return dial(std::vector{*ip});
  dial_.resolving = address.host;
  const auto started = os::resolve_in_background(
      address.host, address.port, [this, ref = connection_.ref()](const auto& ips) {
        ref.post([this, ips](Connection&) { dial(ips); });
      });
  if (!started) fail(started.error());
}

void ConnectionHandshake::dial(const Result<std::vector<os::IpAddress>>& ips) {
  if (connection_.phase_ != Phase::kConnecting) return;
  if (!ips) return fail(ips.error());
  if (!std::exchange(dial_.resolving, {}).empty()) resolved_ip_ = ips->front();
  for (auto ip = ips->rbegin(); ip != ips->rend(); ++ip) dial_.addresses.push_back({.ip = *ip});
  dial_next();
}

void ConnectionHandshake::dial_next() {
  WorkerState& worker = connection_.worker_state();
  PskAuthenticator* const authenticator = connection_.authenticator_.get();
  redialing_ = false;
  connection_.link_.reset();
  control_frames_.clear();
  if (authenticator != nullptr) authenticator->reset();
  while (!connection_.link_) {
    const ProviderAddress next = std::move(dial_.addresses.back());
    dial_.addresses.pop_back();
    dial_.unanswered = std::min(dial_.unanswered, dial_.addresses.size());
    if (resolved_ip_) resolved_ip_ = next.ip;
    // An address that drops all packets must leave time for the host's others.
    dial_.give_up_at = TimePoint::max();
    if (const std::size_t untried = dial_.addresses.size() - dial_.unanswered; untried != 0) {
      const TimePoint now = worker.provider->now();
      dial_.share = (connection_.deadline_ - now) / static_cast<Duration::rep>(untried + 1);
      dial_.give_up_at = now + dial_.share;
      worker.expect_deadline(dial_.share);
    }
    auto link = worker.provider->connect(next, dial_.source, events_);
    if (!link && dial_.addresses.empty()) return fail(link.error());
    if (link) connection_.link_ = std::move(*link);
  }
  connection_.writable_ = connection_.alive() && !redialing_;
  if (authenticator == nullptr || connection_.link().authenticates())
    return send_greeting(Type::kHello);
  control_frames_.send({Type::kProof}, bytes_of(authenticator->challenge()));
}

bool ConnectionHandshake::try_next_address() {
  if (connection_.phase_ != Phase::kConnecting || dial_.addresses.empty()) return false;
  connection_.writable_ = false;
  redialing_ = true;
  connection_.schedule();
  return true;
}

Duration ConnectionHandshake::tick(TimePoint now) {
  if (connection_.phase_ == Phase::kConnecting && now >= dial_.give_up_at && !redialing_) {
    dial_.addresses.insert(dial_.addresses.begin(), {.ip = resolved_ip_});
    ++dial_.unanswered;
    try_next_address();
  }
  return dial_.share;
}

void ConnectionHandshake::adopt(std::unique_ptr<Incoming> incoming,
                                std::shared_ptr<ListenerState> listener) {
  listener_ = std::move(listener);
  connection_.phase_ = Phase::kAdopted;
  connection_.set_deadline(listener_->options.timeout);
  connection_.peer_.address = "a peer of " + listener_->address;
  backlog_id_ = listener_->backlog.enter(connection_.ref());
  if (const KeyRing& ring = listener_->options.keys; KeyInternals::present(ring)) {
    connection_.authenticator_ =
        std::make_unique<PskAuthenticator>(connection_.domain().scheme, ring);
  }
  auto link = connection_.worker_state().provider->adopt(std::move(incoming), events_);
  if (!link) return fail(link.error());
  connection_.link_ = std::move(*link);
  connection_.writable_ = connection_.alive();
  connection_.peer_.address = connection_.link().peer_name();
}

void ConnectionHandshake::on_proof(Bytes message) {
  PskAuthenticator* const authenticator = connection_.authenticator_.get();
  const ProofOutcome outcome = PskAuthenticator::on_message(authenticator, message);
  apply(outcome);
  if (outcome.error || !authenticator->authenticated()) return;
  if (const Result<> opened = connection_.link().on_authenticated(); !opened)
    return fail(opened.error());
  if (connection_.phase_ == Phase::kConnecting) send_greeting(Type::kHello);
}

void ConnectionHandshake::apply(const ProofOutcome& outcome) {
  if (outcome.answer) control_frames_.send({Type::kProof}, bytes_of(*outcome.answer));
  if (!outcome.error || !connection_.alive()) return;
  if (!outcome.answer) return fail(*outcome.error);
  connection_.linger(*outcome.error);
}

bool ConnectionHandshake::admits_peer() {
  const PskAuthenticator* const authenticator = connection_.authenticator_.get();
  const bool proven = authenticator != nullptr && authenticator->authenticated();
  if (connection_.phase_ == Phase::kConnecting) {
    if (authenticator == nullptr || proven) return true;
    fail(error_at_client(Mismatch::kKeyUnwanted));
    return false;
  }
  // The listener's keys may have been replaced since the peer authenticated.
  const KeyRing& ring = listener_->options.keys;
  if (!KeyInternals::present(ring)) return true;
  const std::optional<std::string> name =
      proven ? ring.name_of(authenticator->key()) : std::nullopt;
  if (!name) apply(refusal_for(proven ? Mismatch::kWrongKey : Mismatch::kKeyNeeded));
  connection_.peer_.key_name = name.value_or("");
  return name.has_value();
}

void ConnectionHandshake::send_greeting(Type type) {
  const wire::Greeting greeting{.magic = wire::kMagic,
                                .version = wire::kVersion,
                                .features = connection_.own_features(),
                                .instance = connection_.domain().instance,
                                .client_id = connection_.peer_.client_id,
                                .unexpected_bytes = connection_.options().unexpected_bytes,
                                .reserved = 0};
  control_frames_.send({type}, bytes_of(greeting), connection_.own_data_);
}

ConnectionHandshake::Outcome ConnectionHandshake::on_frame(const wire::Prefix& prefix, Bytes fields,
                                                           Bytes payload) {
  if (connection_.phase_ == Phase::kRequested) return Outcome::kMalformed;
  if (prefix.type == Type::kProof) {
    on_proof(fields);
    return Outcome::kHandled;
  }
  const bool client = connection_.phase_ == Phase::kConnecting;
  const auto greeting = take<wire::Greeting>(fields);
  if (prefix.type != (client ? Type::kWelcome : Type::kHello) || !greeting ||
      greeting->magic != wire::kMagic) {
    return Outcome::kMalformed;
  }
  if (!admits_peer()) return Outcome::kHandled;
  // A newer client offers its highest version, and then uses the one in the answer.
  if (client ? greeting->version != wire::kVersion : greeting->version < wire::kVersion) {
    control_frames_.refuse(make_error(
        Errc::kProtocol, "fabric protocol versions {} and {} do not match; upgrade the older side",
        greeting->version.get(), wire::kVersion));
    return Outcome::kHandled;
  }
  if (payload.size() > kMaxPrivateDataBytes ||
      greeting->unexpected_bytes < wire::kMinUnexpectedBytes) {
    return Outcome::kMalformed;
  }
  PeerInfo& peer = connection_.peer_;
  const Link& link = connection_.link();
  peer.data.assign(payload.begin(), payload.end());
  peer.instance = greeting->instance;
  peer.features = greeting->features;
  peer.unexpected_bytes = greeting->unexpected_bytes;
  if (const auto local = link.local_address()) peer.local_address = local->to_string();
  connection_.limits_ = link.limits();
  if (client) {
    dial_ = {};
    return Outcome::kWelcomed;
  }
  peer.client_id = greeting->client_id;
  peer.address = link.peer_name();
  make_request();
  return Outcome::kHandled;
}

bool ConnectionHandshake::refuse_if_listener_closed() {
  if (!listener_->closed) return false;
  control_frames_.refuse({Errc::kRefused, "the listener closed"});
  return true;
}

void ConnectionHandshake::make_request() {
  const std::shared_ptr<ListenerState> listener = listener_;  // on_request may call accept().
  const std::lock_guard lock(listener->mutex);
  if (refuse_if_listener_closed()) return;
  connection_.phase_ = Phase::kRequested;
  leave_backlog();
  WorkerState& worker = connection_.worker_state();
  std::shared_ptr<RequestState>& request = connection_.request_;
  request = std::make_shared<RequestState>(
      RequestState{&connection_, &worker.worker, connection_.peer_, {}});
  if (connection_.authenticator_) request->key = connection_.authenticator_->key();
  worker.call_user([&] { listener->options.on_request(Internals::make<Request>(request)); });
}

bool ConnectionHandshake::accept() {
  if (refuse_if_listener_closed()) return false;
  std::exchange(connection_.request_, nullptr)->connection = nullptr;
  listener_.reset();
  return true;
}

void ConnectionHandshake::on_timeout() {
  const double seconds = in_seconds(connection_.deadline_length_);
  if (connection_.phase_ == Phase::kRequested) {
    control_frames_.refuse(
        make_error(Errc::kTimedOut, "the request was not answered within {:g} s", seconds));
  } else if (connection_.phase_ == Phase::kAdopted) {
    fail(make_error(Errc::kTimedOut, "no greeting within {:g} s", seconds));
  } else if (!dial_.resolving.empty()) {
    connection_.fail(Errc::kTimedOut,
                     os::lookup_timed_out(dial_.resolving, connection_.deadline_length_).message);
  } else {
    fail(make_error(Errc::kTimedOut,
                    "no answer within {:g} s; check that the server runs and can be reached",
                    seconds));
  }
}

void ConnectionHandshake::evict(const std::string& why) {
  if (backlog_id_ == 0) return;
  control_frames_.refuse({Errc::kNoResources, why});
  connection_.end(Errc::kNoResources);
}

void ConnectionHandshake::leave_backlog() {
  if (backlog_id_ != 0) listener_->backlog.leave(std::exchange(backlog_id_, 0));
}

void ConnectionHandshake::report_if_turned_away() {
  if (backlog_id_ == 0 || !listener_->options.on_turned_away) return;
  const std::lock_guard lock(listener_->mutex);
  if (listener_->closed) return;
  connection_.worker_state().call_user(
      [&] { listener_->options.on_turned_away(connection_.status_); });
}

}  // namespace farblock::fabric::detail
