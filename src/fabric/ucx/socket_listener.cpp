// A UCP listener, and its requests on their way to other threads.
#include "fabric/ucx/socket_listener.h"

#include <mutex>
#include <utility>
#include <vector>

#include "fabric/ucx/runtime.h"
#include "os/error.h"

namespace farblock::fabric::ucx {

/// Thread: any, under the mutex.
struct WaitingRoom {
  std::mutex mutex;
  ucp_listener_h listener = nullptr;
  std::vector<ucp_conn_request_h> requests;
};

namespace {

class SocketListener final : public ProviderListener {
 public:
  explicit SocketListener(OnIncoming on_incoming) : on_incoming_(std::move(on_incoming)) {}

  ~SocketListener() override {
    const std::lock_guard lock(room_->mutex);
    if (room_->listener == nullptr) return;
    for (ucp_conn_request_h request : std::exchange(room_->requests, {})) {
      ucp_listener_reject(room_->listener, request);
    }
    ucp_listener_destroy(room_->listener);
  }

  ucs_status_t open(Engine& engine, const os::IpAddress& address) {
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

  [[nodiscard]] Place place() const override { return {.ip = address_}; }

 private:
  static void on_request(ucp_conn_request_h request, void* listener) {
    auto& self = *static_cast<SocketListener*>(listener);
    self.on_incoming_(std::make_unique<SocketIncoming>(self.room_, request));
  }

  OnIncoming on_incoming_;
  std::shared_ptr<WaitingRoom> room_ = std::make_shared<WaitingRoom>();
  os::IpAddress address_;
};

}  // namespace

Result<std::unique_ptr<ProviderListener>> listen_on_socket(Engine& engine,
                                                           const os::IpAddress& address,
                                                           OnIncoming on_incoming) {
  auto listener = std::make_unique<SocketListener>(std::move(on_incoming));
  const Complaint complaint;
  const ucs_status_t status = listener->open(engine, address);
  if (status == UCS_ERR_BUSY) return fail(errno_error(EADDRINUSE));
  if (status != UCS_OK) return fail(complaint.explain(status));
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
  const std::lock_guard lock(room_->mutex);
  if (std::erase(room_->requests, request_) != 0) ucp_listener_reject(room_->listener, request_);
}

Result<> SocketIncoming::take(const std::function<Result<>(ucp_conn_request_h)>& use) {
  // UCX may give the same address to a later request.
  ucp_conn_request_h request = std::exchange(request_, nullptr);
  const std::lock_guard lock(room_->mutex);
  if (std::erase(room_->requests, request) == 0) {
    return fail(Errc::kDisconnected, "its listener has closed");
  }
  return use(request);
}

}  // namespace farblock::fabric::ucx
