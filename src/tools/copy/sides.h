// What the names of a copy's source and destination tell, before either is opened.
#pragma once

#include <string>

#include "tools/copy/chunk.h"

namespace farblock::tools {

/// Returns a text that is equal for two sides that are known to be the same. A stream has none.
/// Errors: kInvalidArgument for a path that is more likely a mistyped address.
Result<std::string> identity_of(const std::string& side, int standard_fd);

/// Has extra slots for each side on `tcp`, unless the other's transport may lock all of them.
Result<ChunkMemory> create_memory_for(const std::string& source, const std::string& destination);

}  // namespace farblock::tools
