#include "net/rdma/device/device.h"

#include <strings.h>

#include <bit>
#include <deque>
#include <filesystem>

#include "net/host.h"
#include "net/rdma/cm/cm_id.h"
#include "net/rdma/device/handles.h"
#include "os/error.h"
#include "os/process/fork.h"

namespace farblock::net::rdma {
namespace {

int preference(const os::IpAddress& address) {
  if (address.family() == AF_INET) return 0;
  const auto* ipv6 = reinterpret_cast<const sockaddr_in6*>(address.get());
  return IN6_IS_ADDR_LINKLOCAL(&ipv6->sin6_addr) ? 2 : 1;
}

Failure explain_no_device() {
  int count = 0;
  if (ibv_device** list = ibv_get_device_list(&count)) ibv_free_device_list(list);
  if (count > 0) {
    return fail(Errc::kUnsupported,
                "cannot open the RDMA connection manager or any RDMA device; run `modprobe "
                "rdma_ucm`, and check the permissions in /dev/infiniband");
  }
  return fail(Errc::kUnsupported,
              "no RDMA device was found; use tcp in place of rdma, or load the adapter's driver "
              "and install "
              "ibverbs-providers (a container also needs /dev/infiniband), or add a software "
              "device with `rdma link add rxe0 type rxe netdev INTERFACE`");
}

DeviceEvent copy_of(const ibv_async_event& event) {
  switch (event.event_type) {
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
    case IBV_EVENT_QP_ACCESS_ERR:
    case IBV_EVENT_QP_LAST_WQE_REACHED:
    case IBV_EVENT_COMM_EST: return {event.event_type, event.element.qp->qp_num};
    case IBV_EVENT_PORT_ERR:
      return {event.event_type, static_cast<std::uint32_t>(event.element.port_num)};
    case IBV_EVENT_CQ_ERR: return {event.event_type, 0, event.element.cq};
    case IBV_EVENT_SRQ_ERR: return {event.event_type, 0, event.element.srq};
    default: return {event.event_type};
  }
}

}  // namespace

Result<std::vector<Device*>> Device::all() {
  struct Known {
    os::ProcessMark mark;
    std::mutex mutex;
    std::deque<Device> devices;
    std::vector<Owned<ibv_context*>> lists;  // A context stays open while a list holds it.
  };
  static Known& known = *new Known;  // Workers may outlive static destructors.
  // librdmacm would hand a child its parent's open devices, with their events and their doorbells.
  if (known.mark.inherited()) {
    return fail(Errc::kUnsupported,
                "a child of fork() cannot use RDMA once its parent has; fork first, or call exec");
  }
  const std::lock_guard lock(known.mutex);

  int count = 0;
  Owned<ibv_context*> list(rdma_get_devices(&count));
  if (!list || count == 0) return explain_no_device();
  const std::size_t known_before = known.devices.size();
  std::vector<Device*> present;
  for (ibv_context* context : std::span(list.get(), count)) {
    // Others, such as EFA, have no reliable connections.
    const ibv_transport_type transport = context->device->transport_type;
    if (transport != IBV_TRANSPORT_IB && transport != IBV_TRANSPORT_IWARP) continue;
    const auto found = std::ranges::find(known.devices, context, &Device::context);
    if (found != known.devices.end()) {
      present.push_back(&*found);
    } else if (ibv_device_attr_ex limits{}; ibv_query_device_ex(context, nullptr, &limits) == 0) {
      present.push_back(&known.devices.emplace_back(context, limits));
    }
  }
  if (known.devices.size() > known_before) known.lists.push_back(std::move(list));
  if (present.empty()) {
    return fail(Errc::kUnsupported, "no RDMA device is InfiniBand, RoCE or iWARP; try ucx://");
  }
  return present;
}

Device::Device(ibv_context* context, const ibv_device_attr_ex& attributes)
    : context_(context), attributes_(attributes) {
  set_non_blocking(event_fd());
}

std::string Device::pci_address() const {
  namespace fs = std::filesystem;
  const fs::path parent = fs::path(context_->device->ibdev_path) / "device";
  std::error_code ignored;
  if (fs::canonical(parent / "subsystem", ignored).filename() != "pci") return {};
  return fs::canonical(parent, ignored).filename();
}

bool Device::has_name(std::string_view name_or_address) const {
  if (name_or_address == name()) return true;
  const std::string wanted(name_or_address);
  const std::string address = pci_address();
  return strcasecmp(address.c_str(), wanted.c_str()) == 0 ||
         strcasecmp(address.c_str(), ("0000:" + wanted).c_str()) == 0;
}

bool Device::pages_on_demand() const {
  constexpr std::uint32_t kNeeded = IBV_ODP_SUPPORT_WRITE | IBV_ODP_SUPPORT_READ;
  const ibv_odp_caps& offered = attributes_.odp_caps;
  return (offered.general_caps & IBV_ODP_SUPPORT) != 0 &&
         (offered.per_transport_caps.rc_odp_caps & kNeeded) == kNeeded;
}

/// A device works in its host's byte order; Linux reports no atomics for a ConnectX that cannot.
/// On iWARP they are an extension, which nothing agrees on when a connection is made.
bool Device::has_atomics() const {
  return limits().atomic_cap != IBV_ATOMIC_NONE && !is_iwarp() &&
         std::endian::native == std::endian::little;
}

bool Device::has_atomics_on_demand() const {
  return (attributes_.odp_caps.per_transport_caps.rc_odp_caps & IBV_ODP_SUPPORT_ATOMIC) != 0;
}

/// Linux's irdma and bnxt_re leave both rights on whatever they are asked, and on iWARP the kernel
/// sets them itself. No query tells, so only devices whose drivers pass the flags on are trusted.
bool Device::obeys_access_flags() const {
  constexpr std::uint32_t kMellanox = 0x0002c9;
  constexpr std::uint32_t kSoftRoce = 0xffffff;
  return !is_iwarp() && (limits().vendor_id == kMellanox || limits().vendor_id == kSoftRoce);
}

Result<ibv_port_attr> Device::port(std::uint8_t number) const {
  ibv_port_attr attributes{};
  if (const int error = ibv_query_port(context_, number, &attributes)) {
    return fail(errno_error(error), "cannot query port {} of {}", number, name());
  }
  return attributes;
}

std::vector<ibv_gid_entry> Device::gids() const {
  std::size_t capacity = 0;
  for (unsigned number = 1; number <= limits().phys_port_cnt; ++number) {
    if (const auto attributes = port(number)) capacity += attributes->gid_tbl_len;
  }
  std::vector<ibv_gid_entry> table(capacity);
  table.resize(std::max<ssize_t>(ibv_query_gid_table(context_, table.data(), capacity, 0), 0));
  return table;
}

std::vector<os::IpAddress> Device::addresses() const {
  std::vector<os::IpAddress> own;
  for (const InterfaceAddress& entry : interface_addresses()) {
    const os::IpAddress& address = entry.address;
    if (!address.is_loopback() && device_of(address) == context_) own.push_back(address);
  }
  std::ranges::stable_sort(own, {}, preference);
  return own;
}

void Device::subscribe(const void* subscriber, std::function<void(const DeviceEvent&)> deliver) {
  const std::lock_guard lock(mutex_);
  subscribers_[subscriber] = std::move(deliver);
}

void Device::unsubscribe(const void* subscriber) {
  const std::lock_guard lock(mutex_);
  subscribers_.erase(subscriber);
}

bool Device::dispatch_events() {
  const std::lock_guard lock(mutex_);
  ibv_async_event event{};
  while (ibv_get_async_event(context_, &event) == 0) {
    const DeviceEvent copy = copy_of(event);
    ibv_ack_async_event(&event);  // Until then, destroying its object would block.
    for (const auto& subscriber : subscribers_) subscriber.second(copy);
  }
  return errno == EAGAIN || errno == EINTR;
}

ibv_context* device_of(const os::IpAddress& address) {
  Result<CmId> probe = CmId::create();
  return probe && probe->bind(with_port(address, 0)) ? probe->get()->verbs : nullptr;
}

}  // namespace farblock::net::rdma
