// The plug-in's entry points, and its domain.
#include "fabric/provider.h"

#include "fabric/ucx/context.h"
#include "fabric/ucx/memory.h"
#include "fabric/ucx/pin_claim.h"
#include "fabric/ucx/runtime.h"
#include "fabric/ucx/worker.h"
#include "os/error.h"

namespace farblock::fabric::ucx {
namespace {

class UcxDomain final : public ProviderDomain {
 public:
  UcxDomain(std::unique_ptr<LogRoute> route, Context context, int family)
      : route_(std::move(route)), context_(std::move(context)), family_(family) {}

  Result<std::unique_ptr<ProviderWorker>> create_worker() override {
    return ucx::create_worker(context_.get(), family_);
  }

  Result<std::unique_ptr<Registration>> register_memory(std::span<std::byte> memory,
                                                        const RegionOptions& options) override {
    return UcxRegistration::create(context_.get(), memory, options.access);
  }

 private:
  std::unique_ptr<LogRoute> route_;
  Context context_;
  int family_;
};

Result<std::unique_ptr<ProviderDomain>> open(std::span<const os::IpAddress> near,
                                             const DomainOptions& options) {
  auto route = std::make_unique<LogRoute>(options.log);
  auto context = open_context(near);
  FARBLOCK_TRY(context);
  FARBLOCK_TRY(PinClaim::for_worker(context->get()));
  log(options.log, LogLevel::kInfo,
      "UCX {} with {}; ucx trusts its network: whoever can reach its ports can reach this "
      "process's memory",
      ucp_get_version_string(), transports_of(*context));
  return std::unique_ptr<ProviderDomain>(
      std::make_unique<UcxDomain>(std::move(route), std::move(*context), family_for(near)));
}

Diagnosis diagnose() {
  Diagnosis diagnosis;
  diagnosis.findings.push_back(fmt::format("UCX {}", ucp_get_version_string()));
  if (auto context = open_context({})) {
    diagnosis.findings.push_back("transports: " + transports_of(*context));
    if (const auto pins = PinClaim::for_worker(context->get()); !pins) {
      diagnosis.problem = pins.error();
    }
  } else {
    diagnosis.problem = std::move(context.error());
  }
  return diagnosis;
}

// UCX's own constructors have just run, because this plug-in depends on it.
[[gnu::constructor]] void on_load() { tame_runtime(); }

}  // namespace

extern "C" const Provider farblock_provider_v1 = {open, diagnose};

}  // namespace farblock::fabric::ucx
