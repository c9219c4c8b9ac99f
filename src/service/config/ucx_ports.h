// The rule that a server opens UCX's TCP ports only with --insecure.
#pragma once

#include <string>

#include "farblock/result.h"

namespace farblock::service {

/// For a listener without --insecure, whether or not there is a key. Loads UCX for a ucx address,
/// but opens no port. If UCX cannot be used at all, listening reports that later.
/// Errors: kInvalidArgument if UCX would use TCP for `address`, with the ways out.
Result<> refuse_ucx_over_tcp(const std::string& address, bool in_file = false);

}  // namespace farblock::service
