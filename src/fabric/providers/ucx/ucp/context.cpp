#include "fabric/providers/ucx/ucp/context.h"

#include <strings.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <set>
#include <sstream>

#include "fabric/providers/ucx/ucp/async_pause.h"
#include "fabric/providers/ucx/ucp/devices.h"
#include "fabric/providers/ucx/ucp/runtime.h"
#include "os/error.h"

namespace farblock::fabric::ucx {
namespace {

// Shared memory reports no peer errors. With DC, closing an endpoint leaves the peer's access.
constexpr std::string_view kTransports = "^sm,self,dc";

struct Setting {
  std::string_view component;  // Empty for UCP's own.
  std::string_view name;
  std::string value;
};

// A component's setting can be given under several prefixes, or none.
bool user_has_set(std::string_view component, std::string_view name) {
  if (component.empty()) return std::getenv(fmt::format("UCX_{}", name).c_str()) != nullptr;
  const std::string ending = fmt::format("_{}", name);
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    if (text.starts_with("UCX_") && text.substr(0, text.find('=')).ends_with(ending)) return true;
  }
  return false;
}

int family_for(std::span<const os::IpAddress> near) {
  if (const char* chosen = std::getenv("UCX_TCP_AF_PRIO")) {
    return strncasecmp(chosen, "inet6", 5) == 0 ? AF_INET6 : AF_INET;
  }
  const auto is_ipv4 = [](const os::IpAddress& address) { return address.family() == AF_INET; };
  return near.empty() || std::any_of(near.begin(), near.end(), is_ipv4) ? AF_INET : AF_INET6;
}

bool version_is_at_least(unsigned min_minor) {
  unsigned major = 0;
  unsigned minor = 0;
  unsigned release = 0;
  ucp_get_version(&major, &minor, &release);
  return major > 1 || minor >= min_minor;
}

std::vector<Setting> defaults(std::span<const os::IpAddress> near, std::string_view transports,
                              std::string_view managers) {
  std::vector<Setting> settings = {
      {"", "TLS", std::string(transports)},
      {"", "SOCKADDR_TLS_PRIORITY", std::string(managers)},
      // A connection stays on the device of its address, and is set up in one step.
      {"", "CM_USE_ALL_DEVICES", "n"},
      // A spin lock wastes whole time slices when its holder shares a core.
      {"", "USE_MT_MUTEX", "y"},
      // Not every machine has every component that is named here.
      {"", "WARN_INVALID_CONFIG", "n"},
      // TCP's own put goes on after its endpoint is closed; the emulated one does not.
      {"TCP_", "PUT_ENABLE", "n"},
      {"TCP_", "CONN_NB", "y"},
      {"TCP_", "AF_PRIO", family_for(near) == AF_INET6 ? "inet6" : "inet"},
      // A restarted listener gets its port back.
      {"TCP_", "CM_REUSEADDR", "y"},
      {"RDMA_", "CM_REUSEADDR", "y"},
  };
  // A segment is a system call. It may not be larger than the receiver's.
  if (!user_has_set("TCP_", "RX_SEG_SIZE")) settings.push_back({"TCP_", "TX_SEG_SIZE", "64K"});
  // Each worker listens on every interface that it is given.
  if (std::string devices = devices_near(near); !devices.empty()) {
    settings.push_back({"", "NET_DEVICES", std::move(devices)});
  }
  // In 1.16 to 1.18 the newer protocols emulate every get on an endpoint that reports peer errors.
  if (!version_is_at_least(19)) settings.push_back({"", "PROTO_ENABLE", "n"});
  // UCX would keep every page with registered memory from a child of fork(), which then crashes.
  if (fork_copies_pinned_pages()) settings.push_back({"IB_", "FORK_INIT", "n"});
  // Keep-alives give an endpoint by worker address a UD lane. UCX 1.13 aborts when the endpoint
  // ends while its first message still waits there, as it does if the peer is gone.
  if (!version_is_at_least(14) && may_use_rdma(near)) {
    settings.push_back({"", "KEEPALIVE_INTERVAL", "inf"});
  }
  return settings;
}

ucs_status_t apply_defaults(ucp_config_t* config, const std::vector<Setting>& settings) {
  // Since UCX 1.17 a component's setting is named with its prefix, and before that without.
  const bool prefixed = version_is_at_least(17);
  for (const Setting& setting : settings) {
    if (user_has_set(setting.component, setting.name)) continue;
    const std::string name = fmt::format("{}{}", prefixed ? setting.component : "", setting.name);
    const ucs_status_t status = ucp_config_modify(config, name.c_str(), setting.value.c_str());
    if (status != UCS_OK) return status;
  }
  return UCS_OK;
}

// UCP offers these only in a report, with a line "resource N : ... TRANSPORT/DEVICE" for each.
std::vector<std::string> resources_of(ucp_context_h context) {
  std::istringstream report(
      capture_report([&](FILE* stream) { ucp_context_print_info(context, stream); }));
  std::vector<std::string> resources;
  for (std::string line; std::getline(report, line);) {
    if (line.find(" resource ") == std::string::npos) continue;
    resources.emplace_back(line.substr(line.rfind(' ') + 1));
  }
  return resources;
}

bool has_tcp_manager(std::string_view managers) {
  const char* const chosen = std::getenv("UCX_SOCKADDR_TLS_PRIORITY");
  const std::string_view list = chosen != nullptr ? chosen : managers;
  return list.find("tcp") != std::string_view::npos || list.find('*') != std::string_view::npos;
}

}  // namespace

Result<Context> Context::open_with(std::span<const os::IpAddress> near, std::string_view transports,
                                   std::string_view managers) {
  ucp_params_t params{};
  params.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED;
  params.features = UCP_FEATURE_AM | UCP_FEATURE_RMA | UCP_FEATURE_AMO64 | UCP_FEATURE_WAKEUP;
  params.mt_workers_shared = 1;

  const AsyncPause pause;
  const LogCapture capture;
  ucp_config_t* config = nullptr;
  ucp_context_h context = nullptr;
  ucs_status_t status = ucp_config_read(nullptr, nullptr, &config);
  if (status == UCS_OK) {
    status = apply_defaults(config, defaults(near, transports, managers));
    if (status == UCS_OK) status = ucp_init(&params, config, &context);
    ucp_config_release(config);
  }
  if (status == UCS_ERR_NO_DEVICE && stays_on_loopback(near) &&
      std::ranges::count(near, AF_INET, &os::IpAddress::family) == 0) {
    return fail(Errc::kUnsupported,
                "UCX {} cannot use the IPv6 loopback address; use ucx://127.0.0.1, or tcp://[::1]",
                ucp_get_version_string());
  }
  if (status != UCS_OK) {
    return fail(Errc::kUnsupported,
                "cannot start UCX for {}: {}; check the UCX_* variables against `ucx_info -d`",
                family_for(near) == AF_INET6 ? "IPv6" : "IPv4", capture.explain(status).message);
  }
  Context opened;
  opened.handle_.reset(context);
  opened.resources_ = resources_of(context);
  opened.family_ = family_for(near);
  opened.connects_over_tcp_ = has_tcp_manager(managers);
  return opened;
}

Result<Context> Context::open(std::span<const os::IpAddress> near) {
  if (on_rdma_device(near)) {
    // UCX may be unable to use the device, and the user's variables may ask for TCP.
    auto rdma = open_with(near, fmt::format("{},tcp", kTransports), "rdmacm");
    if (rdma && rdma->count_rdma_ports() != 0) {
      return rdma->has_transport("tcp/") ? open_with(near, kTransports, "rdmacm,tcp")
                                         : std::move(rdma);
    }
  }
  return open_with(near, kTransports, "tcp");
}

std::size_t Context::count_rdma_ports() const {
  std::set<std::string> ports;
  for (const std::string& resource : resources_) {
    if (resource.starts_with("rc_") || resource.starts_with("ud_") || resource.starts_with("dc_")) {
      ports.insert(resource.substr(resource.find('/') + 1));
    }
  }
  return ports.size();
}

bool Context::pins_memory() const {
  return count_rdma_ports() != 0 || has_transport("srd/") || has_transport("knem/") ||
         has_transport("xpmem/");
}

bool Context::has_transport(std::string_view prefix) const {
  return std::ranges::any_of(
      resources_, [&](const std::string& resource) { return resource.starts_with(prefix); });
}

std::string_view Context::hint() const {
  return connects_over_tcp_ ? ""
                            : "; ucx uses only RDMA here, so for an address or a peer that has no "
                              "RDMA device use tcp://, or set UCX_TLS=tcp";
}

}  // namespace farblock::fabric::ucx
