#include "fabric/providers/ucx/ucp/ucp_worker.h"

#include "fabric/providers/ucx/ucp/runtime.h"
#include "os/error.h"

namespace farblock::fabric::ucx {

template <AmId kId>
ucs_status_t UcpWorker::subscribe() {
  ucp_am_handler_param_t params{};
  params.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                      UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG;
  params.id = static_cast<unsigned>(kId);
  params.flags = UCP_AM_FLAG_WHOLE_MSG;
  params.arg = &handler_;
  params.cb = [](void* handler, const void* /*header*/, std::size_t /*header_bytes*/, void* data,
                 std::size_t size_bytes, const ucp_am_recv_param_t* about) {
    // Ours are eager and name their sender. A rendezvous has no data behind `data`.
    if ((about->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) == 0 &&
        (about->recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP) != 0) {
      static_cast<AmHandler*>(handler)->on_message(kId, about->reply_ep,
                                                   {static_cast<std::byte*>(data), size_bytes});
    }
    return UCS_OK;
  };
  return ucp_worker_set_am_recv_handler(worker_, &params);
}

ucs_status_t UcpWorker::query_address() {
  ucp_worker_attr_t attributes{.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
  const ucs_status_t status = ucp_worker_query(worker_, &attributes);
  if (status != UCS_OK) return status;
  const auto* const bytes = reinterpret_cast<const std::byte*>(attributes.address);
  address_.assign(bytes, bytes + attributes.address_length);
  ucp_worker_release_address(worker_, attributes.address);
  return UCS_OK;
}

Result<std::unique_ptr<UcpWorker>> UcpWorker::create(const Context& context, AmHandler& handler) {
  Result<MemlockReservation> memlock = MemlockReservation::for_worker(context);
  FARBLOCK_TRY(memlock);
  ucp_worker_params_t params{};
  params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
  params.thread_mode = UCS_THREAD_MODE_SERIALIZED;

  const AsyncPause pause;
  const LogCapture capture;
  std::unique_ptr<UcpWorker> ucp_worker;
  ucp_worker_h worker = nullptr;
  ucs_status_t status = ucp_worker_create(context.get(), &params, &worker);
  if (status == UCS_OK) {
    ucp_worker = std::make_unique<UcpWorker>(context, worker, std::move(*memlock), handler);
  }
  if (status == UCS_OK) status = ucp_worker->subscribe<AmId::kFrames>();
  if (status == UCS_OK) status = ucp_worker->subscribe<AmId::kConnectRequest>();
  if (status == UCS_OK) status = ucp_worker->subscribe<AmId::kConnectReply>();
  if (status == UCS_OK) status = ucp_worker->query_address();
  if (status == UCS_OK) status = ucp_worker_get_efd(worker, &ucp_worker->fd_);
  if (status != UCS_OK) return fail(capture.explain(status), "cannot make a UCX worker");
  return ucp_worker;
}

UcpWorker::~UcpWorker() {
  const AsyncPause pause;
  ucp_worker_destroy(worker_);
}

void UcpWorker::expect_socket_close() {
  closes_socket_ = true;
  if (in_progress_ && !pause_) pause_.emplace();
}

}  // namespace farblock::fabric::ucx
