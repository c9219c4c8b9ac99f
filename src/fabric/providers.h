// The providers that exist, by scheme.
#pragma once

#include <array>
#include <memory>
#include <string_view>

#include "fabric/provider.h"

namespace farblock::fabric {

inline constexpr std::array<std::string_view, 4> kSchemes = {"shm", "tcp", "rdma", "ucx"};

/// Loads its plug-in if it is one. Errors: kUnsupported, with the remedy.
Result<const Provider*> find_provider(std::string_view scheme);

/// A domain over a provider of the caller's, such as a simulated one, for addresses of `scheme`.
Domain make_domain(std::string_view scheme, std::unique_ptr<ProviderDomain> provider,
                   LogCallback log = {});

}  // namespace farblock::fabric
