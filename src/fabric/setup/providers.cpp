#include "fabric/setup/providers.h"

#include <algorithm>

#include "os/error.h"
#include "os/process/plugin.h"

namespace farblock::fabric {
namespace {

struct Declaration {
  std::string_view scheme;
  Capabilities capabilities;
  const Provider* built_in = nullptr;
  const char* plugin = nullptr;
  os::PluginPackages packages{};
};

constexpr std::array kDeclarations = {
    Declaration{"shm", {.uses_socket_path = true, .completes_at_post = true}, &shm_provider},
    Declaration{"tcp", {.uses_tcp_socket = true, .encrypts = true}, &tcp_provider},
    Declaration{.scheme = "rdma",
                .capabilities = {.uses_device = true,
                                 .pages_on_demand = true,
                                 .loopback_is_wildcard = true},
                .plugin = "verbs",
                .packages = {.to_build = "libibverbs-dev and librdmacm-dev",
                             .to_run = "librdmacm1 and ibverbs-providers"}},
    Declaration{.scheme = "ucx",
                .capabilities = {.uses_device = true,
                                 .withdrawal_needs_polling = true,
                                 .trusts_network = true},
                .plugin = "ucx",
                .packages = {.to_build = "libucx-dev", .to_run = "libucx0"}}};
static_assert(std::ranges::equal(kDeclarations, kSchemes, {}, &Declaration::scheme));

}  // namespace

Capabilities capabilities_of(std::string_view scheme) {
  const auto* const found = std::ranges::find(kDeclarations, scheme, &Declaration::scheme);
  return found != kDeclarations.end() ? found->capabilities : Capabilities{};
}

Result<const Provider*> find_provider(std::string_view scheme) {
  const auto* const found = std::ranges::find(kDeclarations, scheme, &Declaration::scheme);
  if (found == kDeclarations.end()) {
    return fail(Errc::kInvalidArgument, "there is no transport '{}'; choose shm, tcp, rdma or ucx",
                printable(scheme));
  }
  if (found->built_in != nullptr) return found->built_in;
  const auto symbol = os::load_plugin(found->plugin, kProviderSymbol, found->packages);
  if (symbol) return static_cast<const Provider*>(*symbol);
  return fail(Errc::kUnsupported, "{}:// is not available: {}, or use tcp://", scheme,
              symbol.error().message);
}

}  // namespace farblock::fabric
