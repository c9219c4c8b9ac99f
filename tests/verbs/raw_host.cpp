// The active end of an RDMA connection, which tests/e2e/nvme_rdma_host.py calls through ctypes. It
// knows no protocol, and shares no code with the target.
#include <infiniband/verbs.h>
#include <poll.h>
#include <rdma/rdma_cma.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

namespace {

constexpr int kTimeoutMs = 60000;
constexpr std::uint32_t kDepth = 256;
constexpr std::uint32_t kResponseBytes = 16;
constexpr std::size_t kAnswerBytes = 32;
// Soft-RoCE passes on the kernel's flag, which has another value.
constexpr unsigned kHasInvalidated = IBV_WC_WITH_INV | 1U << 2;

void require(bool holds, const char* step) {
  if (holds) return;
  std::perror(step);
  std::abort();
}

struct Connection {
  /// Returns the event's type, and copies the start of its private data to `answer`.
  rdma_cm_event_type next_event(char* answer = nullptr) const {
    rdma_cm_event* event = nullptr;
    require(rdma_get_cm_event(events, &event) == 0, "rdma_get_cm_event");
    const rdma_conn_param& given = event->param.conn;
    if (answer != nullptr && given.private_data != nullptr) {
      std::memcpy(answer, given.private_data,
                  std::min<std::size_t>(given.private_data_len, kAnswerBytes));
    }
    const rdma_cm_event_type type = event->event;
    rdma_ack_cm_event(event);
    return type;
  }

  void post_receive(std::uint64_t slot) {
    ibv_sge range{reinterpret_cast<std::uintptr_t>(responses[slot].data()), kResponseBytes,
                  responses_region->lkey};
    ibv_recv_wr request{.wr_id = slot, .sg_list = &range, .num_sge = 1};
    ibv_recv_wr* refused = nullptr;
    ibv_post_recv(id->qp, &request, &refused);
  }

  void post(ibv_send_wr request) const {
    request.wr_id = kDepth;
    request.send_flags = IBV_SEND_SIGNALED;
    ibv_send_wr* refused = nullptr;
    ibv_post_send(id->qp, &request, &refused);
  }

  rdma_event_channel* events = nullptr;
  rdma_cm_id* id = nullptr;
  ibv_pd* domain = nullptr;
  ibv_comp_channel* channel = nullptr;
  ibv_cq* completions = nullptr;
  ibv_mr* region = nullptr;
  ibv_mr* responses_region = nullptr;
  std::vector<ibv_mw*> windows;
  std::array<std::array<char, kResponseBytes>, kDepth> responses{};
  bool ended = false;
};

}  // namespace

extern "C" {

/// Prepares a connection to `address`, whose peer may read and write `memory`.
Connection* raw_open(sockaddr* address, void* memory, std::size_t size_bytes, unsigned receives) {
  auto* made = new Connection;
  made->events = rdma_create_event_channel();
  require(made->events != nullptr &&
              rdma_create_id(made->events, &made->id, nullptr, RDMA_PS_TCP) == 0 &&
              rdma_resolve_addr(made->id, nullptr, address, kTimeoutMs) == 0 &&
              made->next_event() == RDMA_CM_EVENT_ADDR_RESOLVED &&
              rdma_resolve_route(made->id, kTimeoutMs) == 0 &&
              made->next_event() == RDMA_CM_EVENT_ROUTE_RESOLVED,
          "resolve");
  made->domain = ibv_alloc_pd(made->id->verbs);
  made->channel = ibv_create_comp_channel(made->id->verbs);
  made->completions = ibv_create_cq(made->id->verbs, 4 * kDepth, nullptr, made->channel, 0);
  ibv_qp_init_attr wanted{.send_cq = made->completions,
                          .recv_cq = made->completions,
                          .cap = {2 * kDepth, kDepth, 1, 1, 0},
                          .qp_type = IBV_QPT_RC};
  require(rdma_create_qp(made->id, made->domain, &wanted) == 0, "rdma_create_qp");
  const bool has_windows = made->id->verbs->device->transport_type == IBV_TRANSPORT_IB;
  made->region = ibv_reg_mr(made->domain, memory, size_bytes,
                            IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ |
                                IBV_ACCESS_REMOTE_WRITE | (has_windows ? IBV_ACCESS_MW_BIND : 0));
  made->responses_region = ibv_reg_mr(made->domain, made->responses.data(), sizeof made->responses,
                                      IBV_ACCESS_LOCAL_WRITE);
  require(made->region != nullptr && made->responses_region != nullptr, "ibv_reg_mr");
  for (unsigned slot = 0; slot < receives; ++slot) made->post_receive(slot);
  return made;
}

/// Returns whether the peer has accepted. `answer` gets 32 bytes of its private data.
bool raw_connect(Connection* connection, const char* data, std::uint8_t size_bytes,
                 std::uint8_t read_depth, char* answer) {
  rdma_conn_param offer{.private_data = data,
                        .private_data_len = size_bytes,
                        .responder_resources = read_depth,
                        .retry_count = 7,
                        .rnr_retry_count = 7};
  require(rdma_connect(connection->id, &offer) == 0, "rdma_connect");
  return connection->next_event(answer) == RDMA_CM_EVENT_ESTABLISHED;
}

std::uint32_t raw_key(const Connection* connection) { return connection->region->rkey; }

/// Returns a new key for a part of the memory, which the peer can invalidate.
std::uint32_t raw_bind(Connection* connection, std::uint64_t address, std::uint64_t size_bytes) {
  ibv_mw* window =
      connection->windows.emplace_back(ibv_alloc_mw(connection->domain, IBV_MW_TYPE_2));
  require(window != nullptr, "ibv_alloc_mw");
  ibv_send_wr request{.opcode = IBV_WR_BIND_MW};
  request.bind_mw = {
      window,
      ibv_inc_rkey(window->rkey),
      {connection->region, address, size_bytes, IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE}};
  connection->post(request);
  return request.bind_mw.rkey;
}

/// The message lies in the memory.
void raw_send(Connection* connection, std::uint64_t address, std::uint32_t size_bytes) {
  ibv_sge range{address, size_bytes, connection->region->lkey};
  connection->post({.sg_list = &range, .num_sge = 1, .opcode = IBV_WR_SEND});
}

/// It uses up a receive of the peer, and leaves its buffer as it was.
void raw_write_immediate(Connection* connection) {
  connection->post({.opcode = IBV_WR_RDMA_WRITE_WITH_IMM});
}

/// Waits for a message. Returns the key that it has invalidated, or 0 for none; -1 if the
/// connection has ended; -2 after a long silence.
std::int64_t raw_receive(Connection* connection, char* response) {
  for (;;) {
    ibv_req_notify_cq(connection->completions, 0);
    for (ibv_wc done{}; ibv_poll_cq(connection->completions, 1, &done) == 1;) {
      if (done.status != IBV_WC_SUCCESS || done.wr_id == kDepth) continue;
      std::memcpy(response, connection->responses[done.wr_id].data(), kResponseBytes);
      connection->post_receive(done.wr_id);
      return (done.wc_flags & kHasInvalidated) != 0 ? done.invalidated_rkey : 0;
    }
    if (connection->ended) return -1;
    std::array<pollfd, 2> waits{
        {{connection->channel->fd, POLLIN}, {connection->events->fd, POLLIN}}};
    if (poll(waits.data(), waits.size(), kTimeoutMs) == 0) return -2;
    ibv_cq* queue = nullptr;
    void* unused = nullptr;
    if (waits[0].revents != 0 && ibv_get_cq_event(connection->channel, &queue, &unused) == 0) {
      ibv_ack_cq_events(queue, 1);
    }
    if (waits[1].revents != 0) {
      connection->ended = connection->next_event() == RDMA_CM_EVENT_DISCONNECTED;
    }
  }
}

void raw_close(Connection* connection) {
  rdma_disconnect(connection->id);
  rdma_destroy_qp(connection->id);
  for (ibv_mw* window : connection->windows) ibv_dealloc_mw(window);
  ibv_dereg_mr(connection->region);
  ibv_dereg_mr(connection->responses_region);
  ibv_destroy_cq(connection->completions);
  ibv_destroy_comp_channel(connection->channel);
  ibv_dealloc_pd(connection->domain);
  rdma_destroy_id(connection->id);
  rdma_destroy_event_channel(connection->events);
  delete connection;
}

}  // extern "C"
