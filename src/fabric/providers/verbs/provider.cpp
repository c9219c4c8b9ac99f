// The plug-in's entry points, and what `farblock doctor` says of RDMA.
#include "fabric/provider.h"

#include "fabric/providers/host.h"
#include "fabric/providers/verbs/domain.h"
#include "fabric/providers/verbs/setup/negotiated_params.h"
#include "os/error.h"
#include "os/text/units.h"

namespace farblock::fabric::verbs {
namespace {

/// Enough for a few connections with small buffers.
constexpr std::size_t kMinUsefulPinBytes = 2 * kMiB;

std::string describe_device(const Device& device) {
  const std::string address = device.pci_address();
  return fmt::format("{}: {}, {}on-demand paging, {}shared receive queues", device.name(),
                     address.empty() ? "not on PCI" : "PCI " + address,
                     device.pages_on_demand() ? "" : "no ",
                     device.limits().max_srq > 0 ? "" : "no ");
}

const char* link_kind(const Device& device, const ibv_port_attr& port) {
  if (device.is_iwarp()) return "iWARP";
  return port.link_layer == IBV_LINK_LAYER_ETHERNET ? "RoCE" : "InfiniBand";
}

bool list_ports(const Device& device, std::vector<std::string>& lines) {
  const std::vector<ibv_gid_entry> gids = device.gids();
  bool active = false;
  for (unsigned number = 1; number <= device.limits().phys_port_cnt; ++number) {
    const Result<ibv_port_attr> port = device.port(number);
    if (!port) {
      lines.push_back(port.error().message);
      continue;
    }
    const bool up = port->state == IBV_PORT_ACTIVE;
    active |= up;
    const std::string name = fmt::format("{} port {}", device.name(), number);
    lines.push_back(fmt::format("{}: {}, {}, MTU {}", name, link_kind(device, *port),
                                up ? "active" : ibv_port_state_str(port->state),
                                mtu_bytes(port->active_mtu)));
    for (const ibv_gid_entry& gid : gids) {
      if (gid.port_num == number) lines.push_back(name + ": " + describe_gid(gid));
    }
  }
  return active;
}

/// Lists `device`, and says whether a connection over it could work.
Result<> examine(Device& device, std::vector<std::string>& lines) {
  lines.push_back(describe_device(device));
  const bool active = list_ports(device, lines);
  const std::vector<os::IpAddress> addresses = device.addresses();
  for (const os::IpAddress& address : addresses) {
    lines.push_back(fmt::format("{}: address {}", device.name(), address.host()));
  }
  if (!active) {
    return fail(Errc::kDisconnected,
                "no port of {} is active; check the cable, bring its interface up, and on "
                "InfiniBand run a subnet manager",
                device.name());
  }
  if (addresses.empty()) {
    return fail(Errc::kNotFound,
                "{} has no IP address; give its interface one (on InfiniBand, by IPoIB)",
                device.name());
  }
  const Result<ProtectionDomain> pd = ProtectionDomain::open(device, 0);
  FARBLOCK_TRY(pd);
  FARBLOCK_TRY(PinnedBuffer::create(*pd, kMinUsefulPinBytes, IBV_ACCESS_LOCAL_WRITE));
  return {};
}

Diagnosis diagnose() {
  const std::uint64_t limit = memlock_limit_bytes();
  const std::string shown = limit == RLIM_INFINITY ? "unlimited" : format_size(limit);
  Diagnosis diagnosis{.findings = {"locked-memory limit: " + shown}};
  const Result<std::vector<Device*>> devices = Device::all();
  if (!devices) return {diagnosis.findings, devices.error()};
  std::vector<Error> problems;
  for (Device* device : *devices) {
    const Result<> usable = examine(*device, diagnosis.findings);
    if (!usable) problems.push_back(usable.error());
  }
  if (problems.size() == devices->size()) {
    diagnosis.problem = problems.back();
    problems.pop_back();
  }
  for (const Error& problem : problems) diagnosis.findings.push_back(problem.message);
  return diagnosis;
}

}  // namespace
}  // namespace farblock::fabric::verbs

extern "C" const farblock::fabric::Provider farblock_provider_v2 = {
    farblock::fabric::verbs::VerbsDomain::open, farblock::fabric::verbs::diagnose};
