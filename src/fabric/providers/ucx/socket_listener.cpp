// A UCP listener, and its requests on their way to other threads.
#include "fabric/providers/ucx/socket_listener.h"

#include <ucs/async/async_fwd.h>

#include <mutex>
#include <utility>
#include <vector>

#include "fabric/providers/ucx/runtime.h"
#include "os/error.h"

namespace farblock::fabric::ucx {

/// Thread: any, under the mutex. Whoever needs an AsyncPause as well takes that first.
struct WaitingRoom {
  bool over_tcp = false;
  std::mutex mutex;
  ucp_listener_h listener = nullptr;
  std::vector<ucp_conn_request_h> requests;
};

namespace {

// A TCP listener's engine, which has no endpoints. UCX keeps connections that have not yet sent
// their request when their listener goes, and crashes on that request. Only destroying the UCP
// worker closes them. This engine is also never locked while UCX's thread runs, so no event is
// queued for a socket that then moves to another engine; see async_pause.h.
class ListenerEngine final : public std::enable_shared_from_this<ListenerEngine>,
                             private Engine::Receiver {
 public:
  explicit ListenerEngine(std::shared_ptr<os::Mailbox> mailbox) : mailbox_(std::move(mailbox)) {}
  ListenerEngine(const ListenerEngine&) = delete;
  ~ListenerEngine() {
    if (watched_) ucs_async_remove_handler(engine_->fd(), /*sync=*/1);
  }

  Result<Engine*> start(const Context& context) {
    auto engine = Engine::create(context, *this);
    FARBLOCK_TRY(engine);
    engine_ = std::move(*engine);
    const ucs_status_t status = ucs_async_set_event_handler(
        UCS_ASYNC_MODE_THREAD_MUTEX, engine_->fd(), 0, on_readable, this, nullptr);
    if (status != UCS_OK) return fail(error_of(status));
    watched_ = true;
    progress();
    return engine_.get();
  }

 private:
  // On UCX's thread, so that a worker that only polls needs no system call to hear of a request.
  static void on_readable(int fd, ucs_event_set_types_t /*events*/, void* argument) {
    auto& self = *static_cast<ListenerEngine*>(argument);
    ucs_async_modify_handler(fd, 0);
    self.mailbox_->post([weak = self.weak_from_this()] {
      if (const auto alive = weak.lock()) alive->progress();
    });
  }

  void progress() {
    const AsyncPause pause;
    while (engine_->progress() || !engine_->arm()) {
    }
    ucs_async_modify_handler(engine_->fd(), UCS_EVENT_SET_EVREAD);
  }

  void on_message(Topic /*topic*/, ucp_ep_h /*sender*/, Bytes /*message*/) override {}

  std::shared_ptr<os::Mailbox> mailbox_;
  std::unique_ptr<Engine> engine_;
  bool watched_ = false;
};

class SocketListener final : public ProviderListener {
 public:
  explicit SocketListener(OnIncoming on_incoming) : on_incoming_(std::move(on_incoming)) {}

  // With rdma_cm too, a request that arrives while UCX destroys the listener would outlive it.
  ~SocketListener() override {
    const AsyncPause pause;
    const std::lock_guard lock(room_->mutex);
    for (ucp_conn_request_h request : std::exchange(room_->requests, {})) {
      ucp_listener_reject(room_->listener, request);
    }
    if (room_->listener != nullptr) ucp_listener_destroy(room_->listener);
    own_engine_.reset();
  }

  Result<> open(Engine& workers_engine, std::shared_ptr<os::Mailbox> mailbox,
                const os::IpAddress& address) {
    const AsyncPause pause;
    const Context& context = workers_engine.context();
    Result<Engine*> engine = &workers_engine;
    if (context.connects_over_tcp()) {
      room_->over_tcp = true;
      own_engine_ = std::make_shared<ListenerEngine>(std::move(mailbox));
      engine = own_engine_->start(context);
      FARBLOCK_TRY(engine);
    }
    const Complaint complaint;
    const ucs_status_t status = create(**engine, address);
    if (status == UCS_ERR_BUSY) {
      return fail(Errc::kBusy, "{}; stop what listens there, or choose another port",
                  errno_error(EADDRINUSE).message);
    }
    if (status == UCS_OK) return {};
    Error error = complaint.explain(status);
    error.message += context.hint();
    return fail(std::move(error));
  }

  [[nodiscard]] ProviderAddress address() const override { return {.ip = address_}; }

 private:
  ucs_status_t create(Engine& engine, const os::IpAddress& address) {
    ucp_listener_params_t params{};
    params.field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER;
    params.sockaddr = {address.get(), address.size()};
    params.conn_handler = {on_request, this};
    ucs_status_t status = ucp_listener_create(engine.get(), &params, &room_->listener);
    if (status != UCS_OK) return status;
    ucp_listener_attr_t attributes{};
    attributes.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR;
    status = ucp_listener_query(room_->listener, &attributes);
    address_.storage = attributes.sockaddr;
    return status;
  }

  static void on_request(ucp_conn_request_h request, void* listener) {
    auto& self = *static_cast<SocketListener*>(listener);
    self.on_incoming_(std::make_unique<SocketIncoming>(self.room_, request));
  }

  OnIncoming on_incoming_;
  std::shared_ptr<WaitingRoom> room_ = std::make_shared<WaitingRoom>();
  std::shared_ptr<ListenerEngine> own_engine_;
  os::IpAddress address_;
};

}  // namespace

Result<std::unique_ptr<ProviderListener>> listen_on_socket(Engine& engine,
                                                           std::shared_ptr<os::Mailbox> mailbox,
                                                           const os::IpAddress& address,
                                                           OnIncoming on_incoming) {
  auto listener = std::make_unique<SocketListener>(std::move(on_incoming));
  FARBLOCK_TRY(listener->open(engine, std::move(mailbox), address));
  return std::unique_ptr<ProviderListener>(std::move(listener));
}

SocketIncoming::SocketIncoming(std::shared_ptr<WaitingRoom> room, ucp_conn_request_h request)
    : room_(std::move(room)), request_(request) {
  ucp_conn_request_attr_t attributes{};
  attributes.field_mask = UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR;
  if (ucp_conn_request_query(request, &attributes) == UCS_OK) {
    peer_name_ = os::IpAddress{attributes.client_address}.to_string();
  }
  const std::lock_guard lock(room_->mutex);
  room_->requests.push_back(request);
}

SocketIncoming::~SocketIncoming() {
  if (request_ == nullptr) return;
  const AsyncPause pause(room_->over_tcp);
  const std::lock_guard lock(room_->mutex);
  if (std::erase(room_->requests, request_) != 0) ucp_listener_reject(room_->listener, request_);
}

Result<> SocketIncoming::take(const std::function<Result<>(ucp_conn_request_h)>& use) {
  // UCX may give the same address to a later request.
  ucp_conn_request_h request = std::exchange(request_, nullptr);
  const AsyncPause pause(room_->over_tcp);
  const std::lock_guard lock(room_->mutex);
  if (std::erase(room_->requests, request) == 0) {
    return fail(Errc::kDisconnected, "its listener has closed");
  }
  return use(request);
}

}  // namespace farblock::fabric::ucx
