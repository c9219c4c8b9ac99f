#include "fabric/providers/verbs/queues/atomic_loopback.h"

#include <cstring>
#include <thread>

#include "fabric/providers/verbs/queues/atomic_request.h"
#include "os/clock.h"
#include "os/error.h"

namespace farblock::fabric::verbs {
namespace {

/// A device takes microseconds, or milliseconds if it must fetch the page.
constexpr auto kLoopbackTimeout = std::chrono::seconds(2);
constexpr std::uint8_t kLoopbackRetries = 6;

Result<> enter_state(ibv_qp* pair, ibv_qp_attr attributes, int mask) {
  const int error = ibv_modify_qp(pair, &attributes, mask | IBV_QP_STATE);
  if (error != 0) return fail(errno_error(error), "cannot connect a queue pair to itself");
  return {};
}

/// Returns the attributes of `pair`, with a path that leads back to its own port.
Result<ibv_qp_attr> path_to_self(const Device& device, ibv_qp* pair) {
  ibv_qp_attr found{};
  ibv_qp_init_attr unused{};
  constexpr int kWanted = IBV_QP_AV | IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_TIMEOUT;
  if (const int error = ibv_query_qp(pair, &found, kWanted, &unused)) {
    return fail(errno_error(error), "cannot query a queue pair");
  }
  const Result<ibv_port_attr> port = device.port(found.port_num);
  FARBLOCK_TRY(port);
  ibv_ah_attr& path = found.ah_attr;
  path.port_num = found.port_num;
  path.dlid = port->lid;
  if (path.is_global != 0 &&
      ibv_query_gid(device.context(), found.port_num, path.grh.sgid_index, &path.grh.dgid) != 0) {
    return fail_errno("cannot query the port's GID");
  }
  return found;
}

}  // namespace

Result<> AtomicLoopback::open(const ProtectionDomain& pd, const QueuePair& beside) {
  const Result<ibv_qp_attr> own = path_to_self(*pd.device, beside.get());
  FARBLOCK_TRY(own);
  FARBLOCK_TRY(
      assign(result_, PinnedBuffer::create(pd, sizeof(std::uint64_t), IBV_ACCESS_LOCAL_WRITE)));
  completions_.reset(ibv_create_cq(pd.device->context(), 1, nullptr, nullptr, 0));
  if (!completions_) return fail_errno("cannot create a completion queue");
  ibv_qp_init_attr wanted{
      .send_cq = completions_.get(),
      .recv_cq = completions_.get(),
      .cap = {.max_send_wr = 1, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1},
      .qp_type = IBV_QPT_RC};
  pair_.reset(ibv_create_qp(pd.handle.get(), &wanted));
  if (!pair_) return fail_errno("cannot create a queue pair");
  FARBLOCK_TRY(enter_state(pair_.get(),
                           {.qp_state = IBV_QPS_INIT,
                            .qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC,
                            .pkey_index = own->pkey_index,
                            .port_num = own->port_num},
                           IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX | IBV_QP_PORT));
  FARBLOCK_TRY(enter_state(pair_.get(),
                           {.qp_state = IBV_QPS_RTR,
                            .path_mtu = beside.path_mtu(),
                            .dest_qp_num = pair_->qp_num,
                            .ah_attr = own->ah_attr,
                            .max_dest_rd_atomic = 1,
                            .min_rnr_timer = 1},
                           IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                               IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
  constexpr std::uint8_t kForEver = 7;  // A page that is missing is reported as "not ready".
  return enter_state(pair_.get(),
                     {.qp_state = IBV_QPS_RTS,
                      .max_rd_atomic = 1,
                      .timeout = own->timeout,
                      .retry_cnt = kLoopbackRetries,
                      .rnr_retry = kForEver},
                     IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                         IBV_QP_RNR_RETRY);
}

Result<> AtomicLoopback::run(ibv_send_wr& request) {
  ibv_sge range = result_.range(0, sizeof(std::uint64_t));
  request.sg_list = &range;
  request.num_sge = 1;
  ibv_send_wr* refused = nullptr;
  if (const int error = ibv_post_send(pair_.get(), &request, &refused)) {
    return fail(errno_error(error));
  }
  const TimePoint deadline = os::now() + kLoopbackTimeout;
  for (bool late = false; !late; std::this_thread::yield()) {
    late = os::now() >= deadline;  // Before the poll, so that our own pause is not the device's.
    ibv_wc completion{};
    if (ibv_poll_cq(completions_.get(), 1, &completion) != 1) continue;
    if (completion.status != IBV_WC_SUCCESS) return fail(net::rdma::explain(completion.status));
    return {};
  }
  return fail(Errc::kTimedOut, "no answer within {} s", kLoopbackTimeout.count());
}

Result<std::uint64_t> AtomicLoopback::apply(const ProtectionDomain& pd, const QueuePair& beside,
                                            const Atomic& change, std::uint64_t address,
                                            std::uint32_t rkey) {
  ibv_send_wr request{.opcode = opcode_of(change), .send_flags = IBV_SEND_SIGNALED};
  set_operands(request, change, address, rkey);
  Result<> step = pair_ ? Result<>() : open(pd, beside);
  if (step) step = run(request);
  if (!step) {
    pair_.reset();
    return fail(step.error(), "the owner's {} cannot do an atomic for this peer",
                pd.device->name());
  }
  std::uint64_t old_value = 0;
  std::memcpy(&old_value, result_.data(), sizeof old_value);
  return old_value;
}

}  // namespace farblock::fabric::verbs
