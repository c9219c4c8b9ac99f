// Checks that what a target says of a volume fits the volume that is open.
#pragma once

#include <cstdint>
#include <string>

#include "initiator/session.h"
#include "os/error.h"
#include "protocol/native/control.h"

namespace farblock::initiator::native {

/// What a session remembers of its volume. Each part is zero while it is unknown.
struct KnownVolume {
  const LastKnownPath& path;
  std::uint64_t identity;  ///< The FlushTracker's, which may come from an earlier process.
  protocol::VolumeDescriptor descriptor;
};

/// Returns how the volume that was `found` at `address` differs from the known one, or null.
inline const char* volume_mismatch(const protocol::VolumeDescriptor& found,
                                   const std::string& address, const KnownVolume& known) {
  if (known.path.identity != 0 && address != known.path.address &&
      found.identity != known.path.identity) {
    return "this address leads to another";
  }
  if (known.identity != 0 && found.identity != known.identity) {
    return "a new RAM volume, or a replaced or restored file";
  }
  const protocol::VolumeDescriptor& old = known.descriptor;
  if (old.size_bytes != 0 &&
      (found.size_bytes < old.size_bytes || found.block_size_bytes != old.block_size_bytes)) {
    return "it has shrunk or has another block size";
  }
  return nullptr;
}

/// Returns the size in a notice that `volume` has grown. Errors: kProtocol.
inline Result<std::uint64_t> parse_grown_size(const protocol::Control& notice,
                                              const protocol::VolumeDescriptor& volume) {
  const auto grown =
      notice.body_as<protocol::VolumeDescriptor>().value_or(protocol::VolumeDescriptor{});
  if (!protocol::check(grown) || grown.identity != volume.identity ||
      grown.block_size_bytes != volume.block_size_bytes) {
    return fail(Errc::kProtocol, "the target's size notice is malformed");
  }
  return std::uint64_t{grown.size_bytes};
}

}  // namespace farblock::initiator::native
