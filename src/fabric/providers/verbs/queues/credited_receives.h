// The receive buffers that a worker's links share, if the operator asks for that.
#pragma once

#include <memory>

#include "fabric/providers/verbs/common.h"
#include "fabric/providers/verbs/queues/credits.h"

namespace farblock::fabric::verbs {

/// Holds a buffer for every credit that any of its links has given out. Thread: its worker's.
class CreditedReceives final : public net::rdma::SharedReceiveQueue {
 public:
  /// Returns null unless `options` ask for one, and the device has one that is large enough.
  static Result<std::unique_ptr<CreditedReceives>> create(const ProtectionDomain& pd,
                                                          const DomainOptions& options);
  CreditedReceives(const ProtectionDomain& pd, std::uint32_t max_buffers);

  [[nodiscard]] bool has_room() const {
    return !broken && buffers_for(credit_pool.links() + 1) <= capacity();
  }
  /// Adds a link. It reuses the buffers of links that have left before it allocates more.
  Result<> join();

  SrqCreditPool credit_pool;

 private:
  static std::uint32_t buffers_for(std::uint32_t links);
};

}  // namespace farblock::fabric::verbs
