// What volumes of all kinds have in common.
#include "volume/volume.h"

#include "os/error.h"

namespace farblock::volume {

Result<> Volume::grow(std::uint64_t /*size_bytes*/) {
  return fail(Errc::kUnsupported, "this kind of volume cannot grow");
}

}  // namespace farblock::volume
