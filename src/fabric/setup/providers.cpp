// Finding a provider: built in, or in a plug-in.
#include "fabric/setup/providers.h"

#include "os/error.h"
#include "os/process/plugin.h"

namespace farblock::fabric {
namespace {

Result<const Provider*> load(std::string_view scheme, const std::string& plugin,
                             os::PluginPackages packages) {
  const auto symbol = os::load_plugin(plugin, kProviderSymbol, packages);
  if (symbol) return static_cast<const Provider*>(*symbol);
  return fail(Errc::kUnsupported, "{}:// is not available: {}, or use tcp://", scheme,
              symbol.error().message);
}

}  // namespace

Result<const Provider*> find_provider(std::string_view scheme) {
  if (scheme == "shm") return &shm_provider;
  if (scheme == "tcp") return &tcp_provider;
  if (scheme == "rdma") {
    return load(scheme, "verbs",
                {.to_build = "libibverbs-dev and librdmacm-dev",
                 .to_run = "librdmacm1 and ibverbs-providers"});
  }
  if (scheme == "ucx") return load(scheme, "ucx", {.to_build = "libucx-dev", .to_run = "libucx0"});
  return fail(Errc::kInvalidArgument, "there is no transport '{}'; choose shm, tcp, rdma or ucx",
              printable(scheme));
}

}  // namespace farblock::fabric
