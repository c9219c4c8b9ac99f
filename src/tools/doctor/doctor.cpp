#include "tools/doctor/doctor.h"

#include "fabric/setup/providers.h"
#include "os/error.h"

namespace farblock::tools {

Result<std::vector<ProviderReport>> examine_providers(std::span<const std::string> schemes) {
  const std::vector<std::string> all(fabric::kSchemes.begin(), fabric::kSchemes.end());
  std::vector<ProviderReport> reports;
  for (const std::string& scheme : schemes.empty() ? std::span(all) : schemes) {
    // An NVMe transport needs what the provider of the same name does.
    const bool is_nvme = scheme == "nvme+tcp" || scheme == "nvme+rdma";
    const Result<const fabric::Provider*> provider =
        fabric::find_provider(is_nvme ? scheme.substr(scheme.find('+') + 1) : scheme);
    if (!provider && provider.error().code == Errc::kInvalidArgument) return fail(provider.error());
    reports.push_back({scheme, provider ? (*provider)->diagnose()
                                        : fabric::Diagnosis{.problem = provider.error()}});
  }
  return reports;
}

}  // namespace farblock::tools
