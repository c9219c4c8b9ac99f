#include "virtio/ring/chain.h"

namespace farblock::virtio {
namespace {

constexpr const char* kTooLong = "its descriptors form a loop, or are too many";

}  // namespace

void Chain::load(const Ring& ring, std::uint16_t head, const GuestMemory& memory) {
  count_ = readable_ = readable_bytes_ = writable_bytes_ = 0;
  last_writable_ = nullptr;
  fault_ = nullptr;
  lacks_memory_ = false;
  if (const char* broken = walk(ring, head, memory)) fault_ = broken;
}

// Goes on past a bad buffer, so that the request's status can still be found and set.
const char* Chain::walk(const Ring& ring, std::uint16_t head, const GuestMemory& memory) {
  std::optional<std::uint64_t> indirect;
  std::uint32_t table_size = ring.size;
  std::uint32_t index = head;
  bool writing = false;
  for (std::size_t steps = 0; steps < kMaxEntries; ++steps) {
    if (index >= table_size) return "a descriptor's index is past the end of its table";
    std::array<std::byte, sizeof(Descriptor)> copy;
    Bytes source = copy;
    if (!indirect) {
      source = {ring.table + sizeof(Descriptor) * index, sizeof(Descriptor)};
    } else if (!memory.read(*indirect + sizeof(Descriptor) * index, copy)) {
      lacks_memory_ = true;
      return "its indirect table lies outside guest memory";
    }
    const Descriptor descriptor = *take<Descriptor>(source);
    if ((descriptor.flags & Descriptor::kIndirect) != 0) {
      if (indirect) return "an indirect table leads to another";
      if (descriptor.size_bytes % sizeof(Descriptor) != 0) {
        return "its indirect table is not a whole number of descriptors";
      }
      indirect = descriptor.address;
      table_size = descriptor.size_bytes / sizeof(Descriptor);
      index = 0;
      continue;
    }
    const bool writes = (descriptor.flags & Descriptor::kDeviceWrites) != 0;
    if (writing && !writes) return "its descriptors loop, or a readable one follows a writable one";
    writing = writes;
    append(descriptor, memory);
    if ((descriptor.flags & Descriptor::kNext) == 0) return nullptr;
    index = descriptor.next;
  }
  return kTooLong;
}

void Chain::append(const Descriptor& descriptor, const GuestMemory& memory) {
  const bool writes = (descriptor.flags & Descriptor::kDeviceWrites) != 0;
  std::uint64_t address = descriptor.address;
  for (std::uint32_t left = descriptor.size_bytes; left != 0;) {
    const GuestRegion* region = memory.find(address);
    if (region == nullptr || count_ == kMaxEntries) {
      fault_ = region == nullptr ? "a descriptor lies outside guest memory" : kTooLong;
      if (region == nullptr) lacks_memory_ = true;
      if (writes) last_writable_ = nullptr;
      return;
    }
    const auto rest = region->bytes.subspan(address - region->guest_address);
    const auto size_bytes = static_cast<std::uint32_t>(std::min<std::size_t>(rest.size(), left));
    entries_[count_++] = {rest.data(), address, size_bytes, region->slot};
    if (writes) {
      writable_bytes_ += size_bytes;
      last_writable_ = rest.data() + size_bytes - 1;
    } else {
      readable_bytes_ += size_bytes;
      readable_ = count_;
    }
    address += size_bytes;
    left -= size_bytes;
  }
}

}  // namespace farblock::virtio
