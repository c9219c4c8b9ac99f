#include "fabric/providers/ucx/setup/socket_listener.h"

#include <ucs/async/async_fwd.h>

#include <mutex>
#include <utility>
#include <vector>

#include "fabric/providers/ucx/ucp/runtime.h"
#include "os/error.h"

namespace farblock::fabric::ucx {

/// Thread: any, under the mutex. Whoever needs an AsyncPause as well takes that first.
struct AcceptBacklog {
  bool over_tcp = false;
  std::mutex mutex;
  ucp_listener_h listener = nullptr;
  std::vector<ucp_conn_request_h> requests;
};

namespace {

// A TCP listener's own UCP worker, which has no endpoints. When a listener is destroyed, UCX keeps
// the connections that have not yet sent their request, and crashes on that request. Only
// destroying the UCP worker closes them. This one is also never locked while UCX's thread runs, so
// no event is queued for a socket that then moves to another; see async_pause.h.
class ListenerUcpWorker final : public std::enable_shared_from_this<ListenerUcpWorker>,
                                private UcpWorker::AmHandler {
 public:
  explicit ListenerUcpWorker(std::shared_ptr<os::Mailbox> mailbox) : mailbox_(std::move(mailbox)) {}
  ~ListenerUcpWorker() {
    if (watched_) ucs_async_remove_handler(ucp_worker_->fd(), /*sync=*/1);
  }

  Result<UcpWorker*> start(const Context& context) {
    FARBLOCK_TRY(assign(ucp_worker_, UcpWorker::create(context, *this)));
    const ucs_status_t status = ucs_async_set_event_handler(
        UCS_ASYNC_MODE_THREAD_MUTEX, ucp_worker_->fd(), 0, on_readable, this, nullptr);
    if (status != UCS_OK) return fail(error_of(status));
    watched_ = true;
    progress();
    return ucp_worker_.get();
  }

 private:
  // On UCX's thread, so that a worker that only polls needs no system call to hear of a request.
  static void on_readable(int fd, ucs_event_set_types_t /*events*/, void* argument) {
    auto& self = *static_cast<ListenerUcpWorker*>(argument);
    ucs_async_modify_handler(fd, 0);
    self.mailbox_->post([weak = self.weak_from_this()] {
      if (const auto alive = weak.lock()) alive->progress();
    });
  }

  void progress() {
    const AsyncPause pause;
    while (ucp_worker_->progress() || !ucp_worker_->arm()) {
    }
    ucs_async_modify_handler(ucp_worker_->fd(), UCS_EVENT_SET_EVREAD);
  }

  void on_message(AmId /*am_id*/, ucp_ep_h /*sender*/, Bytes /*message*/) override {}

  std::shared_ptr<os::Mailbox> mailbox_;
  std::unique_ptr<UcpWorker> ucp_worker_;
  bool watched_ = false;
};

class SocketListener final : public ProviderListener {
 public:
  explicit SocketListener(OnIncoming on_incoming) : on_incoming_(std::move(on_incoming)) {}

  // With rdma_cm too, a request that arrives while UCX destroys the listener would outlive it.
  ~SocketListener() override {
    const AsyncPause pause;
    const std::lock_guard lock(backlog_->mutex);
    for (ucp_conn_request_h request : std::exchange(backlog_->requests, {})) {
      ucp_listener_reject(backlog_->listener, request);
    }
    if (backlog_->listener != nullptr) ucp_listener_destroy(backlog_->listener);
    own_ucp_worker_.reset();
  }

  Result<> open(UcpWorker& shared_ucp_worker, std::shared_ptr<os::Mailbox> mailbox,
                const os::IpAddress& address) {
    const AsyncPause pause;
    const Context& context = shared_ucp_worker.context();
    Result<UcpWorker*> ucp_worker = &shared_ucp_worker;
    if (context.connects_over_tcp()) {
      backlog_->over_tcp = true;
      own_ucp_worker_ = std::make_shared<ListenerUcpWorker>(std::move(mailbox));
      ucp_worker = own_ucp_worker_->start(context);
      FARBLOCK_TRY(ucp_worker);
    }
    const LogCapture capture;
    const ucs_status_t status = create(**ucp_worker, address);
    if (status == UCS_ERR_BUSY) {
      return fail(Errc::kBusy, "{}; stop what listens there, or choose another port",
                  errno_error(EADDRINUSE).message);
    }
    if (status == UCS_OK) return {};
    Error error = capture.explain(status);
    error.message += context.hint();
    return fail(std::move(error));
  }

  [[nodiscard]] ProviderAddress address() const override { return {.ip = address_}; }

 private:
  ucs_status_t create(UcpWorker& ucp_worker, const os::IpAddress& address) {
    ucp_listener_params_t params{};
    params.field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER;
    params.sockaddr = {address.get(), address.size()};
    params.conn_handler = {on_request, this};
    ucs_status_t status = ucp_listener_create(ucp_worker.get(), &params, &backlog_->listener);
    if (status != UCS_OK) return status;
    ucp_listener_attr_t attributes{.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
    status = ucp_listener_query(backlog_->listener, &attributes);
    address_.storage = attributes.sockaddr;
    return status;
  }

  static void on_request(ucp_conn_request_h request, void* listener) {
    auto& self = *static_cast<SocketListener*>(listener);
    self.on_incoming_(std::make_unique<SocketIncoming>(self.backlog_, request));
  }

  OnIncoming on_incoming_;
  std::shared_ptr<AcceptBacklog> backlog_ = std::make_shared<AcceptBacklog>();
  std::shared_ptr<ListenerUcpWorker> own_ucp_worker_;
  os::IpAddress address_;
};

}  // namespace

Result<std::unique_ptr<ProviderListener>> listen_on_socket(UcpWorker& ucp_worker,
                                                           std::shared_ptr<os::Mailbox> mailbox,
                                                           const os::IpAddress& address,
                                                           OnIncoming on_incoming) {
  auto listener = std::make_unique<SocketListener>(std::move(on_incoming));
  FARBLOCK_TRY(listener->open(ucp_worker, std::move(mailbox), address));
  return std::unique_ptr<ProviderListener>(std::move(listener));
}

SocketIncoming::SocketIncoming(std::shared_ptr<AcceptBacklog> backlog, ucp_conn_request_h request)
    : backlog_(std::move(backlog)), request_(request) {
  ucp_conn_request_attr_t attributes{.field_mask = UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR};
  if (ucp_conn_request_query(request, &attributes) == UCS_OK) {
    peer_name_ = os::IpAddress{attributes.client_address}.to_string();
  }
  const std::lock_guard lock(backlog_->mutex);
  backlog_->requests.push_back(request);
}

SocketIncoming::~SocketIncoming() {
  if (request_ == nullptr) return;
  const AsyncPause pause(backlog_->over_tcp);
  const std::lock_guard lock(backlog_->mutex);
  if (std::erase(backlog_->requests, request_) != 0) {
    ucp_listener_reject(backlog_->listener, request_);
  }
}

Result<> SocketIncoming::take(const std::function<Result<>(ucp_conn_request_h)>& use) {
  // UCX may give the same address to a later request.
  ucp_conn_request_h request = std::exchange(request_, nullptr);
  const AsyncPause pause(backlog_->over_tcp);
  const std::lock_guard lock(backlog_->mutex);
  if (std::erase(backlog_->requests, request) == 0) {
    return fail(Errc::kDisconnected, "its listener has closed");
  }
  return use(request);
}

}  // namespace farblock::fabric::ucx
