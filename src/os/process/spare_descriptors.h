// Finding out whether the process is close to its limit of descriptors.
#pragma once

#include <cstddef>

#include "farblock/result.h"

namespace farblock::os {

/// Succeeds if `count` more descriptors could be opened just now. It opens and closes them.
/// Errors: kNoResources, naming the limit.
Result<> check_spare_descriptors(std::size_t count);

}  // namespace farblock::os
