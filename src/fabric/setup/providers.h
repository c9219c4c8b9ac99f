// The providers that exist, by scheme.
#pragma once

#include <array>
#include <memory>
#include <string_view>

#include "fabric/provider.h"

namespace farblock::fabric {

inline constexpr std::array<std::string_view, 4> kSchemes = {"shm", "tcp", "rdma", "ucx"};

/// UCX logs to standard output while it loads, before the plug-in can take its log over. With this
/// as UCX_LOG_FILE those lines go to standard error; UCX ignores the part after the colon, and the
/// plug-in knows by it that the user has not asked for a log file.
inline constexpr const char* kUcxLogWhileLoading = "stderr:farblock";

/// What the provider of `scheme` declares. This loads no plug-in. All false for an unknown scheme.
Capabilities capabilities_of(std::string_view scheme);

/// Loads the provider if it is a plug-in. Errors: kUnsupported with the remedy, kInvalidArgument.
Result<const Provider*> find_provider(std::string_view scheme);

/// A domain over a provider of the caller's, such as a simulated one, for addresses of `scheme`.
Domain make_domain(std::string_view scheme, std::unique_ptr<ProviderDomain> provider,
                   LogCallback log = {});

}  // namespace farblock::fabric
