#include "volume/volume.h"

#include "block/image_format.h"
#include "os/error.h"
#include "volume/kinds.h"

namespace farblock::volume {

Result<> Volume::grow(std::uint64_t /*size_bytes*/) {
  return fail(Errc::kUnsupported, "this kind of volume cannot grow");
}

Result<> check_raw(const char* format, const std::string& path) {
  if (format == nullptr) return {};
  return fail(Errc::kUnsupported,
              "it looks like {} (add ,format=raw to its volume if it is raw), but a volume holds a "
              "raw disk; convert it with: {}",
              format, block::convert_command(format, path));
}

Result<> check_growth(const Info& info, std::uint64_t present_bytes, std::uint64_t wanted_bytes) {
  if (info.read_only) return fail(Errc::kReadOnly, "it is read-only");
  if (wanted_bytes < present_bytes) {
    return fail(Errc::kInvalidArgument, "it has {} bytes, and cannot shrink to {}", present_bytes,
                wanted_bytes);
  }
  if (wanted_bytes % info.block_size_bytes != 0) {
    return fail(Errc::kInvalidArgument, "{} bytes are not whole blocks; give a multiple of {}",
                wanted_bytes, info.block_size_bytes);
  }
  if (wanted_bytes >> 63 != 0) return fail(Errc::kNoSpace, "no volume can be that large");
  return {};
}

Result<block::ExtentMap> Volume::extents(block::Extent range, std::size_t /*max_extents*/) {
  return block::ExtentMap{{range}, range.offset_bytes + range.length_bytes};
}

}  // namespace farblock::volume
