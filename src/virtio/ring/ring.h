// The layout of a split virtqueue (virtio 1.2, section 2.7), which both sides share.
#pragma once

#include <endian.h>

#include <cstddef>
#include <cstdint>

#include "os/bytes.h"

namespace farblock::virtio {

/// Version 1 implies this. QEMU offers it to a legacy driver whether or not the back end does.
inline constexpr std::uint64_t kFeatureAnyLayout = std::uint64_t{1} << 27;
inline constexpr std::uint64_t kFeatureIndirect = std::uint64_t{1} << 28;
inline constexpr std::uint64_t kFeatureEventIndex = std::uint64_t{1} << 29;
inline constexpr std::uint64_t kFeatureVersion1 = std::uint64_t{1} << 32;

inline constexpr std::uint32_t kMaxRingSize = 32768;

struct Descriptor {
  static constexpr std::uint16_t kNext = 1;
  static constexpr std::uint16_t kDeviceWrites = 2;
  static constexpr std::uint16_t kIndirect = 4;

  Le64 address;
  Le32 size_bytes;
  Le16 flags;
  Le16 next;
};
static_assert(sizeof(Descriptor) == 16);

struct UsedElement {
  Le32 head;
  Le32 written_bytes;
};
static_assert(sizeof(UsedElement) == 8);

/// A 16-bit field that the other side reads or writes at any time.
class SharedWord {
 public:
  explicit SharedWord(std::byte* at) : word_(reinterpret_cast<std::uint16_t*>(at)) {}
  [[nodiscard]] std::uint16_t load() const {
    return le16toh(__atomic_load_n(word_, __ATOMIC_ACQUIRE));
  }
  void store(std::uint16_t value) const {
    __atomic_store_n(word_, htole16(value), __ATOMIC_RELEASE);
  }

 private:
  std::uint16_t* word_;
};

/// Where a ring lies in our address space. Positions run freely, and wrap at 65536.
struct Ring {
  /// A side sets this in its flags while it polls and wants no notification.
  static constexpr std::uint16_t kNoNotify = 1;

  static constexpr std::size_t table_bytes(std::size_t size) { return sizeof(Descriptor) * size; }
  static constexpr std::size_t available_bytes(std::size_t size) { return 6 + 2 * size; }
  static constexpr std::size_t used_bytes(std::size_t size) { return 6 + 8 * size; }

  [[nodiscard]] SharedWord driver_flags() const { return SharedWord(available); }
  [[nodiscard]] SharedWord available_index() const { return SharedWord(available + 2); }
  [[nodiscard]] SharedWord available_head(std::uint16_t position) const {
    return SharedWord(available + 4 + 2 * (position & (size - 1)));
  }
  [[nodiscard]] SharedWord used_event() const { return SharedWord(available + 4 + 2 * size); }

  [[nodiscard]] SharedWord device_flags() const { return SharedWord(used); }
  [[nodiscard]] SharedWord used_index() const { return SharedWord(used + 2); }
  [[nodiscard]] SharedWord available_event() const { return SharedWord(used + 4 + 8 * size); }
  [[nodiscard]] UsedElement used_element(std::uint16_t position) const {
    Bytes bytes(used + used_offset(position), sizeof(UsedElement));
    return *take<UsedElement>(bytes);
  }
  void set_used_element(std::uint16_t position, const UsedElement& element) const {
    std::memcpy(used + used_offset(position), &element, sizeof(element));
  }
  [[nodiscard]] std::size_t used_offset(std::uint16_t position) const {
    return 4 + sizeof(UsedElement) * (position & (size - 1));
  }

  /// Whether a device has ever completed a chain. A driver hands the ring over zeroed.
  [[nodiscard]] bool has_been_used() const {
    return used_index().load() != 0 || used_element(0).written_bytes != 0;
  }

  bool operator==(const Ring&) const = default;

  std::byte* table = nullptr;
  std::byte* available = nullptr;  ///< Aligned to 2 bytes, as is `used`.
  std::byte* used = nullptr;
  std::uint32_t size = 0;  ///< A power of two.
};

/// Whether an index that moved from `from` to `to` has passed the position `event`.
constexpr bool needs_event(std::uint16_t event, std::uint16_t from, std::uint16_t to) {
  return static_cast<std::uint16_t>(event - from) < static_cast<std::uint16_t>(to - from);
}

}  // namespace farblock::virtio
