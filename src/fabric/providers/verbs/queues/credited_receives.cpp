#include "fabric/providers/verbs/queues/credited_receives.h"

#include "fabric/providers/verbs/wire.h"
#include "os/error.h"

namespace farblock::fabric::verbs {
namespace {

constexpr std::uint32_t kMaxSharedBuffers = 8192;
constexpr std::uint32_t kPooledBuffers = 256;
/// The pool grows by so many buffers at a time.
constexpr std::uint32_t kGrowthBuffers = 64;

}  // namespace

CreditedReceives::CreditedReceives(const ProtectionDomain& pd, std::uint32_t max_buffers)
    : SharedReceiveQueue(pd, max_buffers, kMessageBytes), credit_pool(kPooledBuffers) {}

Result<std::unique_ptr<CreditedReceives>> CreditedReceives::create(const ProtectionDomain& pd,
                                                                   const DomainOptions& options) {
  if (!options.shared_receive_queue) return nullptr;
  const std::uint32_t max_buffers = capacity_on(*pd.device, kMaxSharedBuffers);
  if (max_buffers < buffers_for(1)) {
    log(options.log, LogLevel::kWarning,
        "{} has no shared receive queue, so each connection has its own", pd.device->name());
    return nullptr;
  }
  auto made = std::make_unique<CreditedReceives>(pd, max_buffers);
  FARBLOCK_TRY(made->open());
  return made;
}

std::uint32_t CreditedReceives::buffers_for(std::uint32_t links) {
  return round_up(kPooledBuffers + links * (kMinWindow + kUpdateReceives), kGrowthBuffers);
}

Result<> CreditedReceives::join() {
  const std::uint32_t needed = buffers_for(credit_pool.links() + 1);
  if (needed > pool.size()) FARBLOCK_TRY(pool.grow(needed - pool.size()));
  credit_pool.join();
  return {};
}

}  // namespace farblock::fabric::verbs
