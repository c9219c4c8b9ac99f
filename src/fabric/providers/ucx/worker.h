// The provider's worker.
#pragma once

#include <memory>

#include "fabric/provider.h"
#include "fabric/providers/ucx/context.h"

namespace farblock::fabric::ucx {

/// `context` must outlive it.
Result<std::unique_ptr<ProviderWorker>> create_worker(const Context& context);

}  // namespace farblock::fabric::ucx
