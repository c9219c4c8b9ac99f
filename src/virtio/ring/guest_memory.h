// The memory that a front end shares, and the translation of its addresses into ours.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "farblock/result.h"
#include "os/memory/bus_guard.h"
#include "os/memory/mapping.h"

namespace farblock::virtio {

/// The most regions at once. It is KVM's traditional limit for a guest.
inline constexpr std::uint32_t kMemorySlots = 509;

struct GuestRegion {
  std::uint64_t guest_address = 0;  ///< As descriptors name it.
  std::uint64_t user_address = 0;   ///< As the front end names it.
  std::span<std::byte> bytes;
  std::uint32_t slot = 0;  ///< Unique, and below kMemorySlots.
  std::shared_ptr<const os::Mapping> mapping;
};

/// Each running ring has its own copy of this table, which keeps the regions mapped.
class GuestMemory {
 public:
  /// Gives `region` its slot. Errors: kInvalidArgument if it overlaps; kNoResources.
  Result<GuestRegion> add(GuestRegion region);
  void remove(std::uint32_t slot);

  /// Null if no region holds `guest_address`.
  [[nodiscard]] const GuestRegion* find(std::uint64_t guest_address) const {
    const auto above = first_above(guest_address);
    if (above == regions_.begin()) return nullptr;
    const GuestRegion& region = *(above - 1);
    return guest_address - region.guest_address < region.bytes.size() ? &region : nullptr;
  }

  /// Returns the region that holds a whole range of the front end's addresses, or null.
  [[nodiscard]] const GuestRegion* find_user(std::uint64_t address, std::size_t size_bytes) const;

  /// False if a part of the range is in no region.
  [[nodiscard]] bool read(std::uint64_t guest_address, std::span<std::byte> out) const;

  /// Returns a region in which a page was found missing (see os/memory/bus_guard.h), or null.
  [[nodiscard]] const GuestRegion* damaged() const {
    return os::any_damage() ? find_damaged() : nullptr;
  }

 private:
  [[nodiscard]] const GuestRegion* find_damaged() const;
  [[nodiscard]] std::vector<GuestRegion>::const_iterator first_above(std::uint64_t address) const {
    return std::upper_bound(regions_.begin(), regions_.end(), address,
                            [](std::uint64_t value, const GuestRegion& region) {
                              return value < region.guest_address;
                            });
  }

  std::vector<GuestRegion> regions_;  // By guest address.
};

}  // namespace farblock::virtio
