#include "tools/doctor/doctor.h"

#include "fabric/setup/providers.h"
#include "os/error.h"

namespace farblock::tools {

Result<std::vector<ProviderReport>> examine_providers(std::span<const std::string> schemes) {
  const std::vector<std::string> all(fabric::kSchemes.begin(), fabric::kSchemes.end());
  std::vector<ProviderReport> reports;
  for (const std::string& scheme : schemes.empty() ? std::span(all) : schemes) {
    const Result<const fabric::Provider*> provider = fabric::find_provider(scheme);
    if (provider) {
      reports.push_back({scheme, (*provider)->diagnose()});
    } else if (provider.error().code == Errc::kInvalidArgument) {
      return fail(provider.error());
    } else {
      reports.push_back({scheme, {.problem = provider.error()}});
    }
  }
  return reports;
}

}  // namespace farblock::tools
