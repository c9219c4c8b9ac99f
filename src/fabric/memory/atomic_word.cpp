#include "fabric/memory/atomic_word.h"

#include "os/error.h"
#include "os/memory/bus_guard.h"

namespace farblock::fabric {

Error misaligned_atomic() {
  return {Errc::kInvalidArgument,
          "an atomic needs an address that is a multiple of 8; let the region start at one"};
}

Result<std::uint64_t> apply_for_peer(Link& link, const Slice& region, std::uint64_t offset_bytes,
                                     const Atomic& change) {
  std::byte* const address = region.data + offset_bytes;
  if (!is_word_aligned(address)) return fail(misaligned_atomic());
  if (Registration& registration = *registration_of(region); registration.needs_device_atomics) {
    return link.apply_atomic(registration, offset_bytes, change);
  }
  const std::uint64_t old_value = apply_with_cpu(address, change);
  if (os::any_damage() && os::is_damaged(address)) {
    return fail(Errc::kIo, "a page of the region is missing: {}", os::why_missing(address));
  }
  return old_value;
}

}  // namespace farblock::fabric
