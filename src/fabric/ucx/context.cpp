// Chooses UCX's settings and opens the context.
#include "fabric/ucx/context.h"

#include <strings.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <set>
#include <string_view>
#include <vector>

#include "fabric/ucx/devices.h"
#include "fabric/ucx/runtime.h"
#include "os/error.h"

namespace farblock::fabric::ucx {
namespace {

struct Setting {
  std::string_view component;  // Empty for UCP's own.
  std::string_view name;
  std::string value;
};

// A component's setting can be given under several prefixes, or none.
bool user_has_set(std::string_view name) {
  const std::string ending = fmt::format("_{}", name);
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    if (text.starts_with("UCX_") && text.substr(0, text.find('=')).ends_with(ending)) return true;
  }
  return false;
}

std::vector<Setting> defaults(std::span<const os::IpAddress> near) {
  std::vector<Setting> settings = {
      // Shared memory reports no peer errors. With DC, closing an endpoint leaves the peer's
      // access.
      {"", "TLS", "^sm,self,dc"},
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
  if (!user_has_set("RX_SEG_SIZE")) settings.push_back({"TCP_", "TX_SEG_SIZE", "64K"});
  // Each worker listens on every interface that it is given.
  if (std::string devices = devices_near(near); !devices.empty()) {
    settings.push_back({"", "NET_DEVICES", std::move(devices)});
  }
  // Linux's rdma_cm takes a loopback address for the wildcard.
  if (stays_on_loopback(near)) settings.push_back({"", "SOCKADDR_TLS_PRIORITY", "tcp"});
  return settings;
}

// Since UCX 1.17 a component's setting is named with its prefix, and before that without.
bool names_have_prefixes() {
  unsigned major = 0;
  unsigned minor = 0;
  unsigned release = 0;
  ucp_get_version(&major, &minor, &release);
  return major > 1 || minor >= 17;
}

ucs_status_t apply_defaults(ucp_config_t* config, std::span<const os::IpAddress> near) {
  for (const Setting& setting : defaults(near)) {
    if (user_has_set(setting.name)) continue;
    const std::string name =
        fmt::format("{}{}", names_have_prefixes() ? setting.component : "", setting.name);
    const ucs_status_t status = ucp_config_modify(config, name.c_str(), setting.value.c_str());
    if (status != UCS_OK) return status;
  }
  return UCS_OK;
}

// UCP offers these only in a report, with a line "resource N : ... TRANSPORT/DEVICE" for each.
std::vector<std::string> resources_of(ucp_context_h context) {
  const std::string report =
      capture_report([&](FILE* stream) { ucp_context_print_info(context, stream); });
  std::vector<std::string> resources;
  for (std::string_view rest = report; !rest.empty();) {
    const std::string_view line = rest.substr(0, rest.find('\n'));
    rest.remove_prefix(std::min(line.size() + 1, rest.size()));
    if (line.find(" resource ") == std::string_view::npos) continue;
    resources.emplace_back(line.substr(line.rfind(' ') + 1));
  }
  return resources;
}

}  // namespace

int family_for(std::span<const os::IpAddress> near) {
  if (const char* chosen = std::getenv("UCX_TCP_AF_PRIO")) {
    return strncasecmp(chosen, "inet6", 5) == 0 ? AF_INET6 : AF_INET;
  }
  const auto is_ipv4 = [](const os::IpAddress& address) { return address.family() == AF_INET; };
  return near.empty() || std::any_of(near.begin(), near.end(), is_ipv4) ? AF_INET : AF_INET6;
}

Result<Context> open_context(std::span<const os::IpAddress> near) {
  ucp_params_t params{};
  params.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED;
  params.features = UCP_FEATURE_AM | UCP_FEATURE_RMA | UCP_FEATURE_AMO64 | UCP_FEATURE_WAKEUP;
  params.mt_workers_shared = 1;

  const Complaint complaint;
  ucp_config_t* config = nullptr;
  ucp_context_h context = nullptr;
  ucs_status_t status = ucp_config_read(nullptr, nullptr, &config);
  if (status == UCS_OK) {
    status = apply_defaults(config, near);
    if (status == UCS_OK) status = ucp_init(&params, config, &context);
    ucp_config_release(config);
  }
  const auto is_ipv6 = [](const os::IpAddress& address) { return address.family() == AF_INET6; };
  if (status == UCS_ERR_NO_DEVICE && stays_on_loopback(near) &&
      std::ranges::all_of(near, is_ipv6)) {
    return fail(Errc::kUnsupported,
                "UCX {} cannot use the IPv6 loopback address; use ucx://127.0.0.1, or tcp://[::1]",
                ucp_get_version_string());
  }
  if (status != UCS_OK) {
    return fail(Errc::kUnsupported,
                "cannot start UCX for {}: {}; check the UCX_* variables against `ucx_info -d`",
                family_for(near) == AF_INET6 ? "IPv6" : "IPv4", complaint.explain(status).message);
  }
  return Context(context);
}

std::string transports_of(const Context& context) {
  std::string list;
  for (const std::string& resource : resources_of(context.get())) {
    list += (list.empty() ? "" : ", ") + resource;
  }
  return list;
}

std::size_t count_rdma_ports(ucp_context_h context) {
  std::set<std::string> ports;
  for (const std::string& resource : resources_of(context)) {
    if (resource.starts_with("rc_") || resource.starts_with("ud_") || resource.starts_with("dc_")) {
      ports.insert(resource.substr(resource.find('/') + 1));
    }
  }
  return ports.size();
}

}  // namespace farblock::fabric::ucx
