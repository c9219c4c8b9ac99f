#include "fabric/providers/ucx/ucp/ucp_endpoint.h"

#include <utility>

#include "fabric/providers/ucx/ucp/runtime.h"
#include "os/error.h"

namespace farblock::fabric::ucx {

Result<> UcpEndpoint::connect(UcpWorker& ucp_worker, const os::IpAddress& peer,
                              const std::optional<os::IpAddress>& source) {
  ucp_ep_params_t params{};
  params.field_mask = UCP_EP_PARAM_FIELD_FLAGS | UCP_EP_PARAM_FIELD_SOCK_ADDR;
  params.flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER;
  params.sockaddr = {peer.get(), peer.size()};
  if (source) {
    params.field_mask |= UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR;
    params.local_sockaddr = {source->get(), source->size()};
  }
  return open(ucp_worker, params);
}

Result<> UcpEndpoint::connect(UcpWorker& ucp_worker, Bytes address) {
  return open(ucp_worker, {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                           .address = reinterpret_cast<const ucp_address_t*>(address.data())});
}

Result<> UcpEndpoint::accept(UcpWorker& ucp_worker, ucp_conn_request_h request) {
  return open(ucp_worker, {.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST, .conn_request = request});
}

Result<> UcpEndpoint::open(UcpWorker& ucp_worker, ucp_ep_params_t params) {
  params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
  params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
  params.err_handler = {.cb = on_failure, .arg = this};
  const bool has_socket = ucp_worker.context().connects_over_tcp() &&
                          (params.field_mask & UCP_EP_PARAM_FIELD_REMOTE_ADDRESS) == 0;
  socket_owner_ = has_socket ? &ucp_worker : nullptr;
  const AsyncPause pause(has_socket);
  const LogCapture capture;
  ucp_ep_h ep = nullptr;
  const ucs_status_t status = ucp_ep_create(ucp_worker.get(), &params, &ep);
  if (status != UCS_OK) return fail(capture.explain(status));
  ep_ = ep;
  status_ = UCS_OK;
  return {};
}

void UcpEndpoint::close() {
  if (ep_ == nullptr) return;
  if (socket_owner_ != nullptr) socket_owner_->expect_socket_close();
  start(closing_, [&](ucp_request_param_t& params) {
    params.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
    params.flags = UCP_EP_CLOSE_FLAG_FORCE;
    return ucp_ep_close_nbx(std::exchange(ep_, nullptr), &params);
  });
}

bool UcpEndpoint::has_rdma() const {
  // UCX 1.13 names an endpoint's transports only in this report: "lane[1]:  2:rc_verbs/DEVICE ...".
  const std::string report = capture_report([&](FILE* stream) { ucp_ep_print_info(ep_, stream); });
  return report.find(":rc_") != std::string::npos || report.find(":dc_") != std::string::npos;
}

std::optional<os::IpAddress> UcpEndpoint::local_address() const {
  ucp_ep_attr_t attributes{.field_mask = UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR};
  if (!usable() || ucp_ep_query(ep_, &attributes) != UCS_OK) return std::nullopt;
  return os::IpAddress{attributes.local_sockaddr};
}

void UcpEndpoint::send(Request& request, AmId am_id, Bytes message) {
  start(request, [&](ucp_request_param_t& params) {
    params.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS | UCP_OP_ATTR_FIELD_MEMORY_TYPE;
    params.flags = UCP_AM_SEND_FLAG_EAGER | UCP_AM_SEND_FLAG_REPLY;
    params.memory_type = UCS_MEMORY_TYPE_HOST;
    return ucp_am_send_nbx(ep_, static_cast<unsigned>(am_id), nullptr, 0, message.data(),
                           message.size(), &params);
  });
}

void UcpEndpoint::track(Request& request, ucs_status_ptr_t outcome) {
  if (UCS_PTR_IS_PTR(outcome)) {
    request.endpoint_ = this;
    request.handle_ = outcome;
    request.status_ = UCS_INPROGRESS;
    ++running_;
  } else {
    request.status_ = UCS_PTR_STATUS(outcome);
    if (!request.succeeded()) record_status(request.status_);
  }
}

void UcpEndpoint::on_complete(void* handle, ucs_status_t status, void* request) {
  Request& ended = *static_cast<Request*>(request);
  ended.handle_ = nullptr;
  ended.status_ = status;
  ucp_request_free(handle);
  --ended.endpoint_->running_;
  ended.endpoint_->record_status(status);
}

void UcpEndpoint::on_failure(void* endpoint, ucp_ep_h /*ep*/, ucs_status_t status) {
  UcpEndpoint& self = *static_cast<UcpEndpoint*>(endpoint);
  if (self.socket_owner_ != nullptr) self.socket_owner_->expect_socket_close();
  self.record_status(status);
}

void UcpEndpoint::record_status(ucs_status_t status) {
  if (status_ == UCS_OK) status_ = status;
  observer_.on_change();
}

}  // namespace farblock::fabric::ucx
