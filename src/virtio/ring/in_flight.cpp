// The in-flight region's layout: a magic number, the device's state, and a journal for each ring.
//
// QEMU may run rings of 1024 entries although it asked for a region for shorter ones: 10.0.13 does,
// whatever its queue-size= says. So a second, longer journal for each ring follows the first ones.
// A region that release 0.1.0 made ends before those.
#include "virtio/ring/in_flight.h"

#include <algorithm>
#include <map>
#include <utility>

#include "os/error.h"

namespace farblock::virtio {
namespace {

constexpr std::uint64_t kMagic = 0x01'6b'6c'62'72'61'66'00;  // "farblk", and the layout's version.
constexpr std::size_t kMagicBytes = kFalseSharingBytes;
constexpr std::size_t kJournalsOffset = kMagicBytes + InFlightRegion::kDeviceStateBytes;
constexpr std::uint32_t kLongRingSize = 1024;

std::size_t journals_bytes(std::uint32_t rings, std::uint32_t ring_size) {
  return rings *
         round_up(sizeof(std::uint64_t) * RingJournal::words_for(ring_size), kFalseSharingBytes);
}

}  // namespace

std::vector<std::uint16_t> RingJournal::recover(const Ring& ring) {
  // The last batch may have been published with its marks still set.
  const std::uint16_t used = ring.used_index().load();
  for (auto position = static_cast<std::uint16_t>(load(kUsedIndex)); position != used; ++position) {
    const std::uint32_t head = ring.used_element(position).head;
    if (head < ring.size) published(head);
  }
  set_used_index(used);

  std::multimap<std::uint64_t, std::uint16_t> marks;
  for (std::uint32_t head = 0; head < ring.size; ++head) {
    if (const std::uint64_t mark = load(kMarks + head); mark != 0) marks.emplace(mark, head);
  }
  std::vector<std::uint16_t> heads;
  for (const auto& [mark, head] : marks) {
    heads.push_back(head);
    last_mark_ = mark;
  }
  return heads;
}

void RingJournal::open(const Ring& ring) {
  for (std::uint32_t head = 0; head < ring.size; ++head) published(head);
  set_used_index(ring.used_index().load());
  store(kOpen, 1);
}

std::uint64_t InFlightRegion::bytes_for(std::uint32_t rings, std::uint32_t ring_size) {
  return kJournalsOffset + journals_bytes(rings, ring_size) +
         (ring_size < kLongRingSize ? journals_bytes(rings, kLongRingSize) : 0);
}

Result<std::shared_ptr<InFlightRegion>> InFlightRegion::adopt(os::Mapping mapping,
                                                              std::uint32_t rings,
                                                              std::uint32_t ring_size) {
  if (mapping.size() < kJournalsOffset + journals_bytes(rings, ring_size) ||
      reinterpret_cast<std::uintptr_t>(mapping.data()) % kFalseSharingBytes != 0) {
    return fail(Errc::kInvalidArgument, "the in-flight region is too small or misaligned");
  }
  auto* magic = reinterpret_cast<std::uint64_t*>(mapping.data());
  const bool fresh = std::all_of(mapping.data(), mapping.data() + kJournalsOffset,
                                 [](std::byte byte) { return byte == std::byte{0}; });
  if (fresh) *magic = kMagic;
  if (*magic != kMagic) {
    return fail(Errc::kInvalidArgument,
                "the in-flight region is another server's; reset the device to change servers");
  }
  return std::shared_ptr<InFlightRegion>(new InFlightRegion(std::move(mapping), rings, ring_size));
}

Result<RingJournal> InFlightRegion::journal(std::uint32_t ring, std::uint32_t ring_size) const {
  const bool has_long_journals = mapping_.size() >= bytes_for(rings_, ring_size_);
  const std::uint32_t longest = std::max(ring_size_, has_long_journals ? kLongRingSize : 0);
  if (ring >= rings_ || ring_size > longest) {
    return fail(Errc::kInvalidArgument,
                "ring {} of size {} does not fit an in-flight region for {} rings of size {}", ring,
                ring_size, rings_, longest);
  }
  const std::size_t offset = ring_size <= ring_size_ ? journals_bytes(ring, ring_size_)
                                                     : journals_bytes(rings_, ring_size_) +
                                                           journals_bytes(ring, kLongRingSize);
  std::byte* start = mapping_.data() + kJournalsOffset + offset;
  return RingJournal({reinterpret_cast<std::uint64_t*>(start), RingJournal::words_for(ring_size)});
}

std::span<std::byte> InFlightRegion::device_state() const {
  return mapping_.bytes().subspan(kMagicBytes, kDeviceStateBytes);
}

}  // namespace farblock::virtio
