// The version that the build system gives.
#include "farblock/result.h"

namespace farblock {

std::string_view version() { return FARBLOCK_VERSION; }

}  // namespace farblock
