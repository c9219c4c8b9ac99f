#include "net/rdma/cm/cm_id.h"

#include "os/error.h"

namespace farblock::net::rdma {
namespace {

constexpr int kBacklog = 1024;
/// Well within a connect deadline: the kernel can miss an ARP reply that comes very fast, and then
/// looks again only when this has passed.
constexpr int kResolveTimeoutMs = 2000;
/// Not 7, which soft-RoCE takes for "never give up".
constexpr std::uint8_t kRetries = 6;
/// 7 means no limit. Credits keep a receive ready, but a page fault at the peer looks the same.
constexpr std::uint8_t kNotReadyRetries = 7;
/// IB_CM_REJ_STALE_CONN, which rdma-core's headers lack.
constexpr int kStaleConnection = 10;

rdma_conn_param parameters(const ibv_qp& pair, ReadDepths reads, Bytes private_data) {
  return {.private_data = private_data.data(),
          .private_data_len = static_cast<std::uint8_t>(private_data.size()),
          .responder_resources = reads.incoming,
          .initiator_depth = reads.outgoing,
          .retry_count = kRetries,
          .rnr_retry_count = kNotReadyRetries,
          .srq = static_cast<std::uint8_t>(pair.srq != nullptr),
          .qp_num = pair.qp_num};
}

Result<> checked(int status, const char* step) {
  if (status != 0) return fail_errno("cannot {}", step);
  return {};
}

std::string status_text(int status) {
  return status < 0 ? errno_error(-status).message : fmt::format("status {}", status);
}

}  // namespace

Result<> CmId::open_channel() {
  channel_.reset(rdma_create_event_channel());
  if (!channel_) return fail_errno("cannot open the RDMA connection manager");
  set_non_blocking(fd());
  fork_hook_ = std::make_unique<os::ForkHook>(os::close_in_child(fd()));
  return {};
}

Result<CmId> CmId::create() {
  CmId made;
  FARBLOCK_TRY(made.open_channel());
  rdma_cm_id* id = nullptr;
  FARBLOCK_TRY(checked(rdma_create_id(made.channel_.get(), &id, nullptr, RDMA_PS_TCP),
                       "create an RDMA connection"));
  made.id_.reset(id);
  return made;
}

Result<CmId> CmId::take_over(Owned<rdma_cm_id> requester, Bytes if_exhausted) {
  CmId made;
  made.id_ = std::move(requester);
  Result<> moved = made.open_channel();
  if (moved) moved = checked(rdma_migrate_id(made.get(), made.channel_.get()), "take a request");
  if (moved) return made;
  made.reject(if_exhausted);
  return fail(moved.error());
}

std::optional<CmEvent> CmId::next_event() {
  rdma_cm_event* event = nullptr;
  if (rdma_get_cm_event(channel_.get(), &event) != 0) return std::nullopt;
  CmEvent copy{event->event, event->status};
  if (const auto* data = static_cast<const std::byte*>(event->param.conn.private_data)) {
    copy.private_data.assign(data, data + event->param.conn.private_data_len);
  }
  if (copy.type == RDMA_CM_EVENT_CONNECT_REQUEST) {
    copy.requester.reset(event->id);
    copy.outgoing_reads = event->param.conn.initiator_depth;
  }
  rdma_ack_cm_event(event);
  return copy;
}

Result<> CmId::bind(os::IpAddress address) {
  if (rdma_bind_addr(get(), reinterpret_cast<sockaddr*>(&address.storage)) == 0) return {};
  if (errno != ENODEV && errno != EADDRNOTAVAIL) return fail(errno_error(errno));
  return fail(Errc::kNotFound, "no RDMA device has the address {}; `farblock doctor` lists theirs",
              address.host());
}

Result<> CmId::listen() {
  if (rdma_listen(get(), kBacklog) != 0) return fail(errno_error(errno));
  return {};
}

Result<> CmId::set_type_of_service(std::optional<std::uint8_t> value) {
  if (!value) return {};
  return checked(rdma_set_option(get(), RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &*value, sizeof *value),
                 "set the traffic class");
}

Result<> CmId::resolve_address(std::optional<os::IpAddress> source, os::IpAddress peer) {
  if (const Result<> bound = source ? bind(*source) : Result<>(); !bound) {
    return fail(bound.error(), "cannot connect from {}", source->to_string());
  }
  auto* from = source ? reinterpret_cast<sockaddr*>(&source->storage) : nullptr;
  auto* to = reinterpret_cast<sockaddr*>(&peer.storage);
  return checked(rdma_resolve_addr(get(), from, to, kResolveTimeoutMs), "find an RDMA route");
}

Result<> CmId::resolve_route() {
  return checked(rdma_resolve_route(get(), kResolveTimeoutMs), "find an RDMA route");
}

Result<> CmId::connect(const ibv_qp& pair, ReadDepths reads, Bytes private_data) {
  rdma_conn_param offer = parameters(pair, reads, private_data);
  return checked(rdma_connect(get(), &offer), "ask for a connection");
}

Result<> CmId::establish() { return checked(rdma_establish(get()), "confirm the connection"); }

Result<> CmId::accept(const ibv_qp& pair, ReadDepths reads, Bytes private_data) {
  rdma_conn_param answer = parameters(pair, reads, private_data);
  return checked(rdma_accept(get(), &answer), "accept the connection");
}

void CmId::reject(Bytes private_data) {
  rdma_reject(get(), private_data.data(), static_cast<std::uint8_t>(private_data.size()));
}

void CmId::disconnect() {
  if (id_->verbs != nullptr) rdma_disconnect(get());
}

bool is_stale_reject(const CmEvent& event) {
  return event.type == RDMA_CM_EVENT_REJECTED && event.status == kStaleConnection;
}

Error explain(const CmEvent& event) {
  if (is_stale_reject(event)) {
    return {Errc::kRefused,
            "the peer's kernel still holds an earlier connection of ours; try again"};
  }
  switch (event.type) {
    case RDMA_CM_EVENT_DISCONNECTED: return {Errc::kDisconnected, "the peer closed the connection"};
    case RDMA_CM_EVENT_REJECTED: return {Errc::kRefused, "the peer refused the connection"};
    case RDMA_CM_EVENT_DEVICE_REMOVAL: return {Errc::kDisconnected, "the RDMA device was removed"};
    case RDMA_CM_EVENT_ADDR_CHANGE:
      return {Errc::kDisconnected,
              "our address has moved to another port, as in a bond's failover"};
    case RDMA_CM_EVENT_ADDR_ERROR:
    case RDMA_CM_EVENT_ROUTE_ERROR:
      return make_error(Errc::kNotFound,
                        "no RDMA device reaches the peer ({}); check its address, and ours with "
                        "`farblock doctor`",
                        status_text(event.status));
    case RDMA_CM_EVENT_UNREACHABLE:
      return make_error(Errc::kTimedOut,
                        "the peer's RDMA device does not answer ({}); check that it has one",
                        status_text(event.status));
    default:
      return make_error(Errc::kDisconnected, "the connection failed with {} ({})",
                        rdma_event_str(event.type), status_text(event.status));
  }
}

}  // namespace farblock::net::rdma
