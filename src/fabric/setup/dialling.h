// What the initiator needs in order not to wait for a name server more than it must.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "farblock/fabric.h"
#include "os/clock.h"

namespace farblock::fabric {

/// As Domain::open(), for a domain that will not listen. It looks a host's name up only where that
/// chooses a device, which is not so on `tcp`. Errors: also kTimedOut, after `lookup_timeout`.
Result<Domain> open_client_domain(std::string_view address, DomainOptions options,
                                  Duration lookup_timeout);

/// For an endpoint that has connected to a host's name: the same address, with the IP address that
/// answered in place of the name. Otherwise nothing.
std::optional<std::string> numeric_address(const Endpoint& endpoint);

}  // namespace farblock::fabric
