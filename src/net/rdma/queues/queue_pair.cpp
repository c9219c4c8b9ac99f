#include "net/rdma/queues/queue_pair.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "os/error.h"
#include "os/text/units.h"

namespace farblock::net::rdma {
namespace {

constexpr int kSendDepth = 256;
constexpr int kMaxReadDepth = 16;
constexpr std::uint32_t kMaxTransferRequestBytes = kGiB;
constexpr std::size_t kUsualSendRequestBytes = 256;
constexpr std::uint8_t kHopLimit = 64;
/// 0.64 ms. The connection manager's default is 655 ms.
constexpr std::uint8_t kNotReadyDelay = 12;

struct RequestShape {
  std::uint32_t inline_bytes;
  int slices;
};

/// No call tells a device's inline size, and its largest gather list may not fit a send request.
/// So these are tried in turn. The first fills 256 bytes on ConnectX.
constexpr std::array<RequestShape, 6> kShapes = {
    {{188, 12}, {96, 12}, {64, 4}, {32, 4}, {0, 4}, {0, 1}}};
/// The first fills 64 bytes.
constexpr std::array<RequestShape, 2> kSmallShapes = {{{16, 1}, {0, 1}}};

/// The RoCE v2 entry for the local address of `id`, whose route is known.
std::optional<ibv_gid_entry> find_roce_v2_gid(const Device& device, const CmId& id) {
  const std::vector<ibv_gid_entry> table = device.gids();
  const ibv_gid& source = id.get()->route.addr.addr.ibaddr.sgid;
  for (const ibv_gid_entry& entry : table) {
    if (entry.port_num == id.get()->port_num &&
        std::memcmp(entry.gid.raw, source.raw, sizeof source.raw) == 0) {
      return roce_v2_equivalent(table, entry.port_num, entry.gid_index);
    }
  }
  return std::nullopt;
}

}  // namespace

std::uint32_t send_depth_for(const Device& device) {
  return std::bit_floor<std::uint32_t>(std::min(device.limits().max_qp_wr, kSendDepth));
}

Error refused_post(const Device& device, int number) {
  return make_error(Errc::kDisconnected, "{} takes no more work: {}", device.name(),
                    errno_error(number).message);
}

Error explain_pair_event(const Device& device, ibv_event_type type) {
  return make_error(type == IBV_EVENT_QP_ACCESS_ERR ? Errc::kProtocol : Errc::kDisconnected,
                    "{} reports: {}", device.name(), ibv_event_type_str(type));
}

Result<QueuePair> QueuePair::create(const ProtectionDomain& pd, const CmId& id,
                                    const PairQueues& queues) {
  const Device& device = *pd.device;
  const Result<ibv_port_attr> port = device.port(id.get()->port_num);
  FARBLOCK_TRY(port);
  QueuePair made(device, id.get()->port_num, *port);
  made.roce_v2_gid_ = find_roce_v2_gid(device, id);
  const bool shares = queues.shared != nullptr;
  const ibv_qp_init_attr wanted{.send_cq = queues.completions,
                                .recv_cq = queues.completions,
                                .srq = queues.shared,
                                .cap = {.max_send_wr = queues.sends,
                                        .max_recv_wr = shares ? 0 : queues.receives,
                                        .max_recv_sge = shares ? 0U : 1U},
                                .qp_type = IBV_QPT_RC};
  FARBLOCK_TRY(made.allocate(pd, wanted, queues.gathers));
  FARBLOCK_TRY(made.enter(IBV_QPS_INIT, id, [](ibv_qp_attr&) {}));
  return made;
}

Result<> QueuePair::allocate(const ProtectionDomain& pd, const ibv_qp_init_attr& wanted,
                             bool gathers) {
  const ibv_device_attr& device = device_->limits();
  const auto shapes = gathers ? std::span<const RequestShape>(kShapes) : kSmallShapes;
  for (const RequestShape shape : shapes) {
    const int slices = std::min(shape.slices, device.max_sge);
    ibv_qp_init_attr granted = wanted;
    granted.cap.max_inline_data = shape.inline_bytes;
    granted.cap.max_send_sge = slices;
    pair_.reset(ibv_create_qp(pd.handle.get(), &granted));
    if (!pair_) continue;
    limits_.depth = wanted.cap.max_send_wr;
    limits_.inline_bytes = std::min(granted.cap.max_inline_data, shape.inline_bytes);
    limits_.write_slices = slices;
    limits_.read_slices = device_->is_iwarp() ? 1 : std::clamp(device.max_sge_rd, 1, slices);
    // Some drivers leave the port's limit at zero.
    limits_.transfer_bytes = port_.max_msg_sz == 0
                                 ? kMaxTransferRequestBytes
                                 : std::min(port_.max_msg_sz, kMaxTransferRequestBytes);
    return {};
  }
  return fail(pinning_error("create a queue pair", *device_,
                            wanted.cap.max_send_wr * kUsualSendRequestBytes, errno));
}

std::uint8_t QueuePair::max_read_depth() const {
  const ibv_device_attr& device = device_->limits();
  return static_cast<std::uint8_t>(
      std::min({device.max_qp_rd_atom, device.max_qp_init_rd_atom, kMaxReadDepth}));
}

Result<> QueuePair::enter(ibv_qp_state state, const CmId& id, const auto& amend) {
  ibv_qp_attr attributes{.qp_state = state};
  int mask = 0;
  if (rdma_init_qp_attr(id.get(), &attributes, &mask) != 0) {
    return fail_errno("cannot get the connection's path on {}", device_->name());
  }
  amend(attributes);
  if (const int error = ibv_modify_qp(get(), &attributes, mask)) {
    return fail(errno_error(error), "{} refuses the connection's path", device_->name());
  }
  return {};
}

void QueuePair::amend_path(ibv_ah_attr& path, const PathChoices& choices,
                           const Options& options) const {
  if (choices.roce_v2) {
    if (const auto gid = roce_v2_equivalent(device_->gids(), port_number_, path.grh.sgid_index)) {
      path.grh.sgid_index = gid->gid_index;
      path.grh.hop_limit = std::max(path.grh.hop_limit, kHopLimit);
    }
  }
  path.grh.traffic_class = options.traffic_class.value_or(path.grh.traffic_class);
  if (!is_roce()) path.sl = options.service_level.value_or(path.sl);
}

Result<> QueuePair::connect(const CmId& id, const PathChoices& choices, const Options& options,
                            RemoteAccess access) {
  // The rights of remote access are known only now.
  FARBLOCK_TRY(enter(IBV_QPS_INIT, id, [&](ibv_qp_attr& attributes) {
    if (!choices.atomics) attributes.qp_access_flags &= ~unsigned{IBV_ACCESS_REMOTE_ATOMIC};
    if (access == RemoteAccess::kNever) attributes.qp_access_flags = 0;
    if (access == RemoteAccess::kLater && device_->obeys_access_flags()) {
      withheld_access_ = std::exchange(attributes.qp_access_flags, 0);
    }
  }));
  FARBLOCK_TRY(enter(IBV_QPS_RTR, id, [&](ibv_qp_attr& attributes) {
    path_mtu_ = attributes.path_mtu = std::min(attributes.path_mtu, choices.mtu);
    attributes.max_dest_rd_atomic = choices.reads.incoming;
    attributes.min_rnr_timer = kNotReadyDelay;
    amend_path(attributes.ah_attr, choices, options);
  }));
  return enter(IBV_QPS_RTS, id, [&](ibv_qp_attr& attributes) {
    attributes.max_rd_atomic = choices.reads.outgoing;
    // The connection manager's own is 0.5 to 2 s, which is what one lost packet would cost.
    attributes.timeout = ack_timeout_exponent(options.ack_timeout.value_or(kDefaultAckTimeout));
  });
}

Result<> QueuePair::allow_access() {
  if (withheld_access_ == 0) return {};
  ibv_qp_attr attributes{.qp_state = IBV_QPS_RTS, .qp_access_flags = withheld_access_};
  if (const int error = ibv_modify_qp(get(), &attributes, IBV_QP_STATE | IBV_QP_ACCESS_FLAGS)) {
    return fail(errno_error(error), "{} refuses to allow remote access", device_->name());
  }
  return {};
}

std::string QueuePair::describe() const {
  std::string text = fmt::format("{} port {}", device_->name(), port_number_);
  if (device_->is_iwarp()) return text + ", iWARP";
  ibv_qp_attr attributes{};
  ibv_qp_init_attr unused{};
  if (ibv_query_qp(get(), &attributes, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_TIMEOUT, &unused) !=
      0) {
    return text;
  }
  const ibv_ah_attr& path = attributes.ah_attr;
  if (ibv_gid_entry gid{};
      ibv_query_gid_ex(device_->context(), port_number_, path.grh.sgid_index, &gid, 0) == 0) {
    text += ", " + describe_gid(gid);
  }
  return fmt::format("{}, MTU {}, {} {}, ACK timeout {} ms", text, mtu_bytes(attributes.path_mtu),
                     is_roce() ? "traffic class" : "service level",
                     is_roce() ? path.grh.traffic_class : path.sl,
                     ack_timeout_of(attributes.timeout) / std::chrono::milliseconds(1));
}

void QueuePair::stop() {
  ibv_qp_attr attributes{.qp_state = IBV_QPS_ERR};
  ibv_modify_qp(get(), &attributes, IBV_QP_STATE);
}

}  // namespace farblock::net::rdma
