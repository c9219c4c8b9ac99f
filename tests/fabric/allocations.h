// Counts calls of operator new, which this program replaces.
#pragma once

#include <cstddef>

namespace farblock::fabric {

/// By the calling thread, so far.
std::size_t allocations();

}  // namespace farblock::fabric
