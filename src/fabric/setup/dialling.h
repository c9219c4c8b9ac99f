// Calls that let the initiator avoid waiting for a name server.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "farblock/fabric.h"
#include "os/clock.h"

namespace farblock::fabric {

/// Like Domain::open(), for a domain that will not listen. It resolves a host name only if the
/// address selects a device. Errors: also kTimedOut, after `lookup_timeout`.
Result<Domain> open_client_domain(std::string_view address, DomainOptions options,
                                  Duration lookup_timeout);

/// If the endpoint connected by host name, returns its address with the IP address that answered.
std::optional<std::string> numeric_address(const Endpoint& endpoint);

}  // namespace farblock::fabric
