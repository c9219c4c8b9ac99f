// The plug-in's entry points, and its domain.
#include "fabric/provider.h"

#include <unistd.h>

#include <atomic>

#include "fabric/providers/ucx/memory.h"
#include "fabric/providers/ucx/ucp/context.h"
#include "fabric/providers/ucx/ucp/memlock_reservation.h"
#include "fabric/providers/ucx/ucp/runtime.h"
#include "fabric/providers/ucx/worker.h"
#include "os/error.h"
#include "os/fd.h"

namespace farblock::fabric::ucx {
namespace {

// UCX has one thread for all contexts. If that runs at a fork(), the child waits for it in vain.
std::atomic<unsigned> open_domains{0};
std::atomic<pid_t> process_of_domains{0};

// UCX aborts if it runs out of descriptors at the wrong step.
Result<> check_descriptors() {
  constexpr std::size_t kNeeded = 32;
  const Result<> spare = os::check_spare_descriptors(kNeeded);
  if (spare) return {};
  return fail(spare.error(), "UCX needs {} free descriptors", kNeeded);
}

class UcxDomain final : public ProviderDomain {
 public:
  UcxDomain(std::unique_ptr<LogRoute> route, Context context)
      : route_(std::move(route)), context_(std::move(context)) {
    process_of_domains = getpid();
    ++open_domains;
  }
  ~UcxDomain() override { --open_domains; }

  Result<std::unique_ptr<ProviderWorker>> create_worker() override {
    FARBLOCK_TRY(check_descriptors());
    auto epoll = os::Epoll::create();
    FARBLOCK_TRY(epoll);
    auto timer = os::TimerFd::create();
    FARBLOCK_TRY(timer);
    auto mailbox = os::Mailbox::create();
    FARBLOCK_TRY(mailbox);
    auto worker = std::make_unique<UcxWorker>(context_, std::move(*epoll), std::move(*timer),
                                              std::move(*mailbox));
    FARBLOCK_TRY(worker->start());
    return std::unique_ptr<ProviderWorker>(std::move(worker));
  }

  Result<std::unique_ptr<Registration>> register_memory(std::span<std::byte> memory,
                                                        const RegionOptions& options) override {
    if (!options.may_pin && context_.pins_memory()) {
      return fail(Errc::kUnsupported, "UCX pins the memory that it registers with an RDMA device");
    }
    return UcxRegistration::create(context_, memory, options.access);
  }

  [[nodiscard]] bool exposes_memory() const override { return context_.opens_tcp_ports(); }

 private:
  std::unique_ptr<LogRoute> route_;
  Context context_;
};

Result<std::unique_ptr<ProviderDomain>> open(std::span<const os::IpAddress> near,
                                             const DomainOptions& options) {
  if (open_domains != 0 && process_of_domains != getpid()) {
    return fail(Errc::kUnsupported,
                "UCX cannot work in a child of fork() whose parent was using it; fork before "
                "opening a ucx address, or call exec()");
  }
  FARBLOCK_TRY(check_descriptors());
  auto route = std::make_unique<LogRoute>(options.log);
  auto context = Context::open(near);
  FARBLOCK_TRY(context);
  FARBLOCK_TRY(MemlockReservation::for_worker(*context));
  const bool tcp = context->opens_tcp_ports();
  log(options.log, tcp ? LogLevel::kWarning : LogLevel::kInfo,
      "UCX {} with {}; ucx trusts its network: whoever can reach its {} can read this process's "
      "memory or crash it, key or no key",
      ucp_get_version_string(), context->transports(), tcp ? "TCP ports" : "RDMA ports");
  return std::unique_ptr<ProviderDomain>(
      std::make_unique<UcxDomain>(std::move(route), std::move(*context)));
}

Diagnosis diagnose() {
  Diagnosis diagnosis{.findings = {fmt::format("UCX {}", ucp_get_version_string())}};
  const Result<Context> context = Context::open({});
  if (!context) return {diagnosis.findings, context.error()};
  diagnosis.findings.push_back("transports: " + context->transports());
  if (context->opens_tcp_ports()) {
    diagnosis.findings.emplace_back("it opens TCP ports, so a target needs --insecure");
  }
  const auto memlock = MemlockReservation::for_worker(*context);
  if (!memlock) diagnosis.problem = memlock.error();
  return diagnosis;
}

// UCX's own constructors have just run, because this plug-in depends on it.
[[gnu::constructor]] void on_load() { configure_runtime(); }

}  // namespace

extern "C" const Provider farblock_provider_v2 = {open, diagnose};

}  // namespace farblock::fabric::ucx
