// The provider's worker.
#pragma once

#include <ucp/api/ucp.h>

#include <memory>

#include "fabric/provider.h"

namespace farblock::fabric::ucx {

/// `context` must outlive it. It takes only IP addresses of `family`.
Result<std::unique_ptr<ProviderWorker>> create_worker(ucp_context_h context, int family);

}  // namespace farblock::fabric::ucx
