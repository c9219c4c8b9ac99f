#include "fabric/setup/listener.h"

#include "fabric/core/connection.h"
#include "fabric/core/internals.h"

namespace farblock::fabric {

using detail::Internals;
using detail::ListenerState;
using detail::WorkerState;

namespace {

const detail::RequestState& state_in(const std::shared_ptr<detail::RequestState>& request) {
  return os::not_moved_from(request, "a Request");
}

detail::Connection* connection_of(const std::shared_ptr<detail::RequestState>& request) {
  return request ? static_cast<detail::Connection*>(request->connection) : nullptr;
}

void pass_to_worker(const std::shared_ptr<ListenerState>& listener,
                    std::unique_ptr<Incoming> incoming) {
  WorkerState* worker = listener->worker;
  if (listener->options.place) {
    WorkerState* chosen = worker;
    worker->call_user([&] { chosen = Internals::state(listener->options.place()).get(); });
    if (&chosen->domain_state == &worker->domain_state) worker = chosen;
  }
  worker->mailbox->post([worker, listener, taken = std::move(incoming)]() mutable {
    worker->add_connection().handshake.adopt(std::move(taken), listener);
  });
}

}  // namespace

Result<Listener> WorkerState::listen(ProviderAddress address, ListenOptions options) {
  if (!admit()) return fail(os::inherited_error("Worker"));
  if (!options.on_request) return fail(Errc::kInvalidArgument, "a listener needs on_request");
  if (options.max_unauthenticated == 0) {
    return fail(Errc::kInvalidArgument, "max_unauthenticated must be at least 1");
  }
  address.access = {options.socket_mode, options.socket_group};
  auto listener = std::make_shared<ListenerState>(std::move(options));
  auto opened = provider->listen(
      address, [weak = std::weak_ptr(listener)](std::unique_ptr<Incoming> incoming) {
        pass_to_worker(weak.lock(), std::move(incoming));
      });
  FARBLOCK_TRY(opened);
  const ProviderAddress bound = (*opened)->address();
  Address actual{.scheme = domain_state.scheme, .path = bound.path};
  if (bound.ip) {
    actual.host = bound.ip->host();
    actual.port = bound.ip->port();
  }
  listener->address = actual.to_string();
  listener->worker = this;
  listener->provider = std::move(*opened);
  listener->provider->reclaim_descriptors = [backlog = &listener->backlog] {
    return backlog->reclaim_descriptors();
  };
  listeners.push_back(listener.get());
  return Internals::make<Listener>(std::move(listener));
}

void ListenerState::close() {
  const std::lock_guard lock(mutex);
  if (closed.exchange(true)) return;
  static_cast<void>(worker->admit());
  provider.reset();
  worker->expect_deadline({});
  std::erase(std::exchange(worker, nullptr)->listeners, this);
}

Result<Listener> Worker::listen(ListenOptions options) {
  return state_->listen({}, std::move(options));
}

Result<Listener> Worker::listen(std::string_view address, ListenOptions options) {
  const auto parsed = detail::parse_for(domain(), address);
  FARBLOCK_TRY(parsed);
  if (parsed->host.empty()) return state_->listen({.path = parsed->path}, std::move(options));
  const auto ips = os::resolve(parsed->host, parsed->port);
  FARBLOCK_TRY(ips);
  Result<Listener> listener = state_->listen({.ip = ips->front()}, options);
  // A name may stand for addresses that this machine lacks. A port in use is final.
  for (std::size_t i = 1; i < ips->size() && !listener && listener.error().code != Errc::kBusy;
       ++i) {
    listener = state_->listen({.ip = (*ips)[i]}, options);
  }
  return listener;
}

Listener& Listener::operator=(Listener&& other) noexcept {
  return os::move_assign(*this, other, &Listener::state_);
}

Listener::~Listener() {
  if (!state_) return;
  state_->process.inherited() ? os::leave_to_parent(state_) : state_->close();
}

const std::string& Listener::address() const {
  return os::not_moved_from(state_, "a Listener").address;
}

Request& Request::operator=(Request&& other) noexcept {
  return os::move_assign(*this, other, &Request::state_);
}

Request::~Request() { reject("the request was dropped unanswered"); }

std::span<const std::byte> Request::private_data() const { return state_in(state_).peer.data; }
std::uint64_t Request::client_id() const { return state_in(state_).peer.client_id; }
const std::string& Request::peer_address() const { return state_in(state_).peer.address; }
const std::string& Request::local_address() const { return state_in(state_).peer.local_address; }
const std::optional<Key>& Request::key() const { return state_in(state_).key; }
const std::string& Request::key_name() const { return state_in(state_).peer.key_name; }
Worker& Request::worker() const { return *state_in(state_).worker; }

Result<Endpoint*> Request::accept(Handler& handler, const EndpointOptions& options) {
  FARBLOCK_TRY(detail::check(options));
  detail::Connection* connection = connection_of(state_);
  if (connection != nullptr && !connection->worker_state().admit()) {
    return fail(os::inherited_error("Request"));
  }
  if (connection == nullptr || !connection->accept(handler, options)) {
    return fail(Errc::kDisconnected, "the request has been answered, or its peer has left");
  }
  return connection;
}

void Request::reject(std::string_view reason, Errc code) {
  detail::Connection* connection = connection_of(state_);
  if (connection == nullptr || !connection->worker_state().admit()) return;
  connection->control_frames.refuse(
      {code == Errc::kOk ? Errc::kRefused : code, std::string(reason)});
}

}  // namespace farblock::fabric
