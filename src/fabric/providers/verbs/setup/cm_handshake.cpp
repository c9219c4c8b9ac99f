#include "fabric/providers/verbs/setup/cm_handshake.h"

#include "os/error.h"
#include "os/random.h"

namespace farblock::fabric::verbs {
namespace {

ReadDepths read_depths(const Hello& hello) { return {hello.read_depth, hello.read_depth}; }

}  // namespace

Result<> CmHandshake::connect(const os::IpAddress& peer,
                              const std::optional<os::IpAddress>& source) {
  params_ = {};
  FARBLOCK_TRY(id_.set_type_of_service(options_.traffic_class));
  return id_.resolve_address(source, peer);
}

Result<> CmHandshake::accept(const Hello& theirs) {
  params_ = {};
  FARBLOCK_TRY(resources_.create(id_, needs_authentication()));
  FARBLOCK_TRY(negotiate_with(theirs));
  FARBLOCK_TRY(connect_pair());
  if (needs_authentication() && (theirs.capabilities & kSupportsCookies) != 0 &&
      (resources_.isolated || (theirs.capabilities & kIsIsolated) != 0)) {
    cookie_ = {os::random_id(), os::random_id()};
  }
  const Cookie presented = authenticated_ ? Cookie{.answer = cookie_.answer} : cookie_;
  const PrivateData data{offer(), presented};
  return id_.accept(*resources_.pair->get(), read_depths(data.hello), bytes_of(data));
}

Result<bool> CmHandshake::on_event(const CmEvent& event, bool connecting) {
  switch (event.type) {
    case RDMA_CM_EVENT_ADDR_RESOLVED:
      if (connecting) FARBLOCK_TRY(id_.resolve_route());
      return false;
    case RDMA_CM_EVENT_ROUTE_RESOLVED:
      if (!connecting) return false;
      FARBLOCK_TRY(resources_.create(id_, needs_authentication()));
      FARBLOCK_TRY(send_request());
      return false;
    case RDMA_CM_EVENT_CONNECT_RESPONSE:
    case RDMA_CM_EVENT_ESTABLISHED:
      if (connecting) FARBLOCK_TRY(handle_reply(event));
      return connecting;
    case RDMA_CM_EVENT_TIMEWAIT_EXIT: return false;
    case RDMA_CM_EVENT_REJECTED:
      if (is_stale_reject(event)) return fail(explain(event));
      if (connecting) return fail(explain_reject(event.private_data));
      // The peer's kernel sends this if the peer closes before the handshake's last step arrives.
      return fail(explain(CmEvent{RDMA_CM_EVENT_DISCONNECTED}));
    default: return fail(explain(event));
  }
}

Result<> CmHandshake::send_request() {
  const PrivateData data{offer(), {.request = cookie_.request}};
  return id_.connect(*resources_.pair->get(), read_depths(data.hello), bytes_of(data));
}

Result<> CmHandshake::connect_pair() {
  return resources_.pair->connect(
      id_,
      {params_.mtu, {params_.read_depth, params_.read_depth}, params_.roce_v2, params_.atomics},
      options_, needs_authentication() ? RemoteAccess::kLater : RemoteAccess::kAllowed);
}

Hello CmHandshake::offer() const {
  const QueuePair& pair = *resources_.pair;
  const Device& device = *resources_.group->pd().device;
  Hello hello{
      .capabilities = static_cast<std::uint16_t>(
          (device.is_iwarp() ? 0 : kHasImmediates) | (pair.has_roce_v2() ? kHasRoceV2 : 0) |
          (needs_authentication() ? kSupportsCookies : 0) |
          (resources_.isolated ? kIsIsolated : 0) | (device.has_atomics() ? kHasAtomics : 0)),
      .credits = static_cast<std::uint16_t>(resources_.credits.window()),
      .mtu = static_cast<std::uint8_t>(pair.port_mtu()),
      .read_depth = pair.max_read_depth()};
  // An accept may not promise more reads than were asked for.
  if (params_.read_depth > 0) hello.read_depth = params_.read_depth;
  return hello;
}

Result<> CmHandshake::handle_reply(const CmEvent& event) {
  const Result<Hello> theirs = parse_hello(event.private_data);
  FARBLOCK_TRY(theirs);
  const Cookie presented = parse_cookie(event.private_data);
  if (needs_authentication()) {
    cookie_ = presented;
  } else if (authenticated_ && presented.answer != cookie_.answer) {
    return fail(Errc::kAccessDenied,
                "another server has answered than the one that proved its key");
  }
  FARBLOCK_TRY(negotiate_with(*theirs));
  // On iWARP the kernel has done both.
  if (event.type == RDMA_CM_EVENT_CONNECT_RESPONSE) {
    FARBLOCK_TRY(connect_pair());
    FARBLOCK_TRY(id_.establish());
  }
  return {};
}

Result<> CmHandshake::negotiate_with(const Hello& theirs) {
  FARBLOCK_TRY(assign(params_, negotiate(offer(), theirs)));
  resources_.credits.earn(theirs.credits);
  return {};
}

}  // namespace farblock::fabric::verbs
