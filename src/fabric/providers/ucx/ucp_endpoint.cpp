// Opens and closes an endpoint, and counts its requests.
#include "fabric/providers/ucx/ucp_endpoint.h"

#include <utility>

#include "fabric/providers/ucx/runtime.h"
#include "os/error.h"

namespace farblock::fabric::ucx {

Result<> Channel::connect(Engine& engine, const os::IpAddress& peer,
                          const std::optional<os::IpAddress>& source) {
  ucp_ep_params_t params{};
  params.field_mask = UCP_EP_PARAM_FIELD_FLAGS | UCP_EP_PARAM_FIELD_SOCK_ADDR;
  params.flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER;
  params.sockaddr = {peer.get(), peer.size()};
  if (source) {
    params.field_mask |= UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR;
    params.local_sockaddr = {source->get(), source->size()};
  }
  return open(engine, params);
}

Result<> Channel::connect(Engine& engine, Bytes address) {
  ucp_ep_params_t params{};
  params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
  params.address = reinterpret_cast<const ucp_address_t*>(address.data());
  return open(engine, params);
}

Result<> Channel::accept(Engine& engine, ucp_conn_request_h request) {
  ucp_ep_params_t params{};
  params.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST;
  params.conn_request = request;
  return open(engine, params);
}

Result<> Channel::open(Engine& engine, ucp_ep_params_t params) {
  params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
  params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
  params.err_handler.arg = this;
  params.err_handler.cb = on_failure;
  const bool has_socket = engine.context().connects_over_tcp() &&
                          (params.field_mask & UCP_EP_PARAM_FIELD_REMOTE_ADDRESS) == 0;
  socket_owner_ = has_socket ? &engine : nullptr;
  const AsyncPause pause(has_socket);
  const Complaint complaint;
  ucp_ep_h endpoint = nullptr;
  const ucs_status_t status = ucp_ep_create(engine.get(), &params, &endpoint);
  if (status != UCS_OK) return fail(complaint.explain(status));
  endpoint_ = endpoint;
  status_ = UCS_OK;
  return {};
}

void Channel::close() {
  if (endpoint_ == nullptr) return;
  if (socket_owner_ != nullptr) socket_owner_->expect_socket_close();
  start(closing_, [&](ucp_request_param_t& params) {
    params.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
    params.flags = UCP_EP_CLOSE_FLAG_FORCE;
    return ucp_ep_close_nbx(std::exchange(endpoint_, nullptr), &params);
  });
}

bool Channel::has_rdma() const {
  // UCX 1.13 names an endpoint's transports only in this report: "lane[1]:  2:rc_verbs/DEVICE ...".
  const std::string report =
      capture_report([&](FILE* stream) { ucp_ep_print_info(endpoint_, stream); });
  return report.find(":rc_") != std::string::npos || report.find(":dc_") != std::string::npos;
}

std::optional<os::IpAddress> Channel::local_address() const {
  ucp_ep_attr_t attributes{};
  attributes.field_mask = UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR;
  if (!usable() || ucp_ep_query(endpoint_, &attributes) != UCS_OK) return std::nullopt;
  return os::IpAddress{attributes.local_sockaddr};
}

void Channel::send(Request& request, Topic topic, Bytes message) {
  start(request, [&](ucp_request_param_t& params) {
    params.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS | UCP_OP_ATTR_FIELD_MEMORY_TYPE;
    params.flags = UCP_AM_SEND_FLAG_EAGER | UCP_AM_SEND_FLAG_REPLY;
    params.memory_type = UCS_MEMORY_TYPE_HOST;
    return ucp_am_send_nbx(endpoint_, static_cast<unsigned>(topic), nullptr, 0, message.data(),
                           message.size(), &params);
  });
}

void Channel::track(Request& request, ucs_status_ptr_t outcome) {
  if (UCS_PTR_IS_PTR(outcome)) {
    request.channel_ = this;
    request.handle_ = outcome;
    request.status_ = UCS_INPROGRESS;
    ++running_;
  } else {
    request.status_ = UCS_PTR_STATUS(outcome);
    if (!request.succeeded()) note(request.status_);
  }
}

void Channel::on_complete(void* handle, ucs_status_t status, void* request) {
  Request& ended = *static_cast<Request*>(request);
  ended.handle_ = nullptr;
  ended.status_ = status;
  ucp_request_free(handle);
  --ended.channel_->running_;
  ended.channel_->note(status);
}

void Channel::on_failure(void* channel, ucp_ep_h /*endpoint*/, ucs_status_t status) {
  Channel& self = *static_cast<Channel*>(channel);
  if (self.socket_owner_ != nullptr) self.socket_owner_->expect_socket_close();
  self.note(status);
}

void Channel::note(ucs_status_t status) {
  if (status_ == UCS_OK) status_ = status;
  observer_.on_change();
}

}  // namespace farblock::fabric::ucx
