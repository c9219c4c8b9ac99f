#include "virtio/ring/guest_memory.h"

#include <bitset>
#include <cstring>

#include "os/bytes.h"
#include "os/error.h"

namespace farblock::virtio {

Result<GuestRegion> GuestMemory::add(GuestRegion region) {
  const std::uint64_t start = region.guest_address;
  const auto above = first_above(start);
  const std::uint64_t limit = above == regions_.end() ? UINT64_MAX : above->guest_address;
  if (find(start) != nullptr || !within(start, region.bytes.size(), limit)) {
    return fail(Errc::kInvalidArgument,
                "{} bytes at guest address {:#x} overlap another region, or wrap around",
                region.bytes.size(), start);
  }
  if (regions_.size() == kMemorySlots) {
    return fail(Errc::kNoResources, "all {} memory slots are in use", kMemorySlots);
  }
  std::bitset<kMemorySlots> taken;
  for (const GuestRegion& other : regions_) taken.set(other.slot);
  for (region.slot = 0; taken[region.slot];) ++region.slot;
  return *regions_.insert(above, std::move(region));
}

void GuestMemory::remove(std::uint32_t slot) {
  std::erase_if(regions_, [&](const GuestRegion& region) { return region.slot == slot; });
}

const GuestRegion* GuestMemory::find_user(std::uint64_t address, std::size_t size_bytes) const {
  for (const GuestRegion& region : regions_) {
    if (within(address - region.user_address, size_bytes, region.bytes.size())) return &region;
  }
  return nullptr;
}

bool GuestMemory::read(std::uint64_t guest_address, std::span<std::byte> out) const {
  while (!out.empty()) {
    const GuestRegion* region = find(guest_address);
    if (region == nullptr) return false;
    const auto rest = region->bytes.subspan(guest_address - region->guest_address);
    const std::size_t count = std::min(rest.size(), out.size());
    std::memcpy(out.data(), rest.data(), count);
    out = out.subspan(count);
    guest_address += count;
  }
  return true;
}

const GuestRegion* GuestMemory::find_damaged() const {
  const auto found = std::ranges::find_if(regions_, [](const GuestRegion& region) {
    return region.mapping && region.mapping->damaged();
  });
  return found == regions_.end() ? nullptr : &*found;
}

}  // namespace farblock::virtio
