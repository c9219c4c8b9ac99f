// A volume's limits as users write and read them.
#pragma once

#include <cstdint>
#include <string>

#include "block/limits.h"
#include "farblock/result.h"
#include "os/text/scalar.h"

namespace farblock::block {

// Neither returns 0. Errors: kInvalidArgument, with the right form.
/// Requests a second, as a plain whole number.
Result<std::uint64_t> parse_iops(const Scalar& value);
/// Bytes a second, as a size such as 200MiB, with or without "/s".
Result<std::uint64_t> parse_bandwidth(const Scalar& value);

/// For messages, such as "5000 IOPS and 200 MiB/s", or "none".
std::string to_text(const Limits& limits);

}  // namespace farblock::block
