// Making a connection: finding the peer, the greetings, and the listener's answer.
#include "fabric/core/connection.h"
#include "fabric/core/internals.h"
#include "fabric/setup/dialling.h"
#include "os/socket/resolver.h"

namespace farblock::fabric::detail {
namespace {

using wire::Type;

// Two of the largest inline messages fit, so that owed credit never starves a sender.
constexpr std::uint32_t kLeastUnexpectedBytes =
    2 * (kMinFramePayloadBytes + wire::kMessageOverheadBytes);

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

void Connection::configure(Handler& handler, const EndpointOptions& options) {
  handler_ = &handler;
  own_data_.assign(options.private_data.begin(), options.private_data.end());
  options_ = options;
  options_.private_data = own_data_;
  options_.timeout = std::min(options.timeout, kMaxWait);
  options_.keep_alive = std::min(options.keep_alive, kMaxWait);
  options_.unexpected_bytes = std::max(options.unexpected_bytes, kLeastUnexpectedBytes);
  ops.set_depth(options.depth);
  worker_.expect_deadline(options_.timeout);
  if (options.keep_alive.count() > 0) worker_.expect_deadline(options_.keep_alive);
}

void Connection::connect(const Address& address, const std::optional<os::IpAddress>& source,
                         Handler& handler, const ConnectOptions& options) {
  configure(handler, options.endpoint);
  set_deadline(options.timeout);
  client_id_ = options.client_id;
  peer_address_ = printable(address.to_string(), 256);
  dial_.source = source;
  if (options.key)
    authenticator_ = std::make_unique<PskAuthenticator>(domain().scheme, *options.key);
  if (address.host.empty()) {
    dial_.places = {{.path = address.path}};
    dial_next();
  } else if (const auto ip = os::parse_ip(address.host, address.port)) {
    dial(std::vector{*ip});
  } else {
    dial_.looking_up = address.host;
    const auto started =
        os::resolve_in_background(address.host, address.port, [waiting = ref_](const auto& ips) {
          waiting.post([ips](Connection& connection) { connection.dial(ips); });
        });
    if (!started) fail(started.error().code, started.error().message);
  }
}

void Connection::dial(const Result<std::vector<os::IpAddress>>& ips) {
  if (state_ != State::kConnecting) return;
  if (!ips) return fail(ips.error().code, ips.error().message);
  if (!std::exchange(dial_.looking_up, {}).empty()) found_ip_ = ips->front();
  for (auto ip = ips->rbegin(); ip != ips->rend(); ++ip) dial_.places.push_back({.ip = *ip});
  dial_next();
}

void Connection::dial_next() {
  link_.reset();
  outbox.clear();
  if (authenticator_) authenticator_->reset();
  while (true) {
    const ProviderAddress next = std::move(dial_.places.back());
    dial_.places.pop_back();
    dial_.silent_places = std::min(dial_.silent_places, dial_.places.size());
    if (found_ip_) found_ip_ = next.ip;
    // An address that drops all packets must leave time for the host's others.
    dial_.move_on_at = TimePoint::max();
    if (const std::size_t untried = dial_.places.size() - dial_.silent_places; untried != 0) {
      const TimePoint now = worker_.provider->now();
      dial_.share = (deadline_ - now) / static_cast<Duration::rep>(untried + 1);
      dial_.move_on_at = now + dial_.share;
      worker_.expect_deadline(dial_.share);
    }
    auto link = worker_.provider->connect(next, dial_.source, *this);
    if (link) {
      link_ = std::move(*link);
      writable_ = alive() && !redial_;
      return introduce();
    }
    if (dial_.places.empty()) return fail(link.error().code, link.error().message);
  }
}

void Connection::move_on_from_silent_place() {
  dial_.move_on_at = TimePoint::max();
  if (redial_) return;
  dial_.places.insert(dial_.places.begin(), {.ip = found_ip_});
  ++dial_.silent_places;
  writable_ = false;
  redial_ = true;
  schedule();
}

void Connection::adopt(std::unique_ptr<Incoming> incoming,
                       std::shared_ptr<ListenerState> listener) {
  state_ = State::kAdopted;
  listener_ = std::move(listener);
  set_deadline(listener_->options.timeout);
  peer_address_ = "a peer of " + listener_->address;
  ticket_ = listener_->lobby.enter(ref_);
  if (const KeyRing& ring = listener_->options.keys;
      farblock::detail::KeyInternals::present(ring)) {
    authenticator_ = std::make_unique<PskAuthenticator>(domain().scheme, ring);
  }
  auto link = worker_.provider->adopt(std::move(incoming), *this);
  if (!link) return fail(link.error().code, link.error().message);
  link_ = std::move(*link);
  writable_ = alive();
  peer_address_ = link_->peer_name();
}

void Connection::greet(Type type) {
  const wire::Greeting greeting{.magic = wire::kMagic,
                                .version = wire::kVersion,
                                .features = own_features(),
                                .instance = domain().instance,
                                .client_id = client_id_,
                                .unexpected_bytes = options_.unexpected_bytes,
                                .reserved = 0};
  outbox.send({type}, bytes_of(greeting), own_data_);
}

bool Connection::on_greeting(const wire::Prefix& prefix, Bytes fields, Bytes payload) {
  const bool client = state_ == State::kConnecting;
  const auto greeting = take<wire::Greeting>(fields);
  if (state_ == State::kRequested || prefix.type != (client ? Type::kWelcome : Type::kHello) ||
      !greeting || greeting->magic != wire::kMagic) {
    return false;
  }
  if (!admits_peer()) return true;
  // A later version offers its highest, and goes by the answer.
  if (client ? greeting->version != wire::kVersion : greeting->version < wire::kVersion) {
    refuse(make_error(Errc::kProtocol,
                      "fabric protocol versions {} and {} do not match; upgrade the older side",
                      greeting->version.get(), wire::kVersion));
    return true;
  }
  if (payload.size() > kMaxPrivateDataBytes || greeting->unexpected_bytes < kLeastUnexpectedBytes)
    return false;
  peer_data_.assign(payload.begin(), payload.end());
  peer_instance_ = greeting->instance;
  peer_features_ = greeting->features;
  if (const auto local = link_->local_address()) local_address_ = local->to_string();
  peer_unexpected_bytes_ = greeting->unexpected_bytes;
  limits_ = link_->limits();
  if (client) {
    dial_ = {};
    open();
    announce();
  } else {
    client_id_ = greeting->client_id;
    peer_address_ = link_->peer_name();
    request();
  }
  return true;
}

void Connection::request() {
  const std::shared_ptr<ListenerState> listener = listener_;
  const std::lock_guard lock(listener->mutex);
  if (listener->closed) return refuse({Errc::kRefused, "the listener closed"});
  state_ = State::kRequested;
  leave_lobby();
  request_ = std::make_shared<RequestState>(RequestState{
      this, &worker_.worker, peer_data_, client_id_, peer_address_, local_address_,
      authenticator_ ? std::optional(authenticator_->key()) : std::nullopt, key_name_});
  worker_.call_user([&] { listener->options.on_request(Internals::make<Request>(request_)); });
}

bool Connection::accept(Handler& handler, const EndpointOptions& options) {
  if (listener_->closed) {
    refuse({Errc::kRefused, "the listener closed"});
    return false;
  }
  std::exchange(request_, nullptr)->connection = nullptr;
  listener_.reset();
  configure(handler, options);
  // Before the greeting, whose failure to leave would end the connection.
  state_ = State::kOpen;
  greet(Type::kWelcome);
  open();
  return true;
}

void Connection::open() {
  unannounced_ = true;
  schedule();
  if (!alive()) return;
  state_ = State::kOpen;
  deadline_ = TimePoint::max();
  deadline_length_ = Duration::max();
  if (closing_) set_deadline(options_.timeout);
  // Both ends work out the same figure.
  const std::uint32_t window_bytes = std::min(peer_unexpected_bytes_, options_.unexpected_bytes);
  inline_bytes_ = std::min<std::size_t>(limits_.frame_payload_bytes,
                                        window_bytes / 2 - wire::kMessageOverheadBytes);
  keys.start();
  ops.start(peer_unexpected_bytes_);
}

void Connection::on_handshake_timeout() {
  const double seconds = in_seconds(deadline_length_);
  if (state_ == State::kRequested) {
    refuse(make_error(Errc::kTimedOut, "the request was not answered within {:g} s", seconds));
  } else if (state_ == State::kAdopted) {
    fail(Errc::kTimedOut, fmt::format("no greeting within {:g} s", seconds));
  } else if (!dial_.looking_up.empty()) {
    fail(Errc::kTimedOut, os::lookup_timed_out(dial_.looking_up, deadline_length_).message);
  } else {
    fail(Errc::kTimedOut,
         fmt::format("no answer within {:g} s; check that the server runs and can be reached",
                     seconds));
  }
}

}  // namespace farblock::fabric::detail

std::optional<std::string> farblock::fabric::numeric_address(const Endpoint& endpoint) {
  const auto& connection = static_cast<const detail::Connection&>(endpoint);
  const std::optional<os::IpAddress>& ip = connection.found_ip();
  if (!ip) return std::nullopt;
  return fmt::format("{}://{}", connection.domain().scheme, ip->to_string());
}
