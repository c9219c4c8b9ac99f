// A descriptor chain, copied out of a guest's ring once and checked.
#pragma once

#include <array>
#include <cstdint>

#include "block/scatter_list.h"
#include "virtio/ring/guest_memory.h"
#include "virtio/ring/ring.h"

namespace farblock::virtio {

/// Thread: one. The object is large, so reuse it. Each load() invalidates the lists of the last.
class Chain {
 public:
  static constexpr std::size_t kMaxEntries = block::ScatterList::kMaxEntries;

  /// `head` must be below the ring's size. Nothing that the guest wrote is trusted.
  void load(const Ring& ring, std::uint16_t head, const GuestMemory& memory);

  /// What is wrong with the chain; null if nothing is.
  [[nodiscard]] const char* fault() const { return fault_; }
  /// Whether a part of it lies outside guest memory.
  [[nodiscard]] bool lacks_memory() const { return lacks_memory_; }
  [[nodiscard]] block::ScatterList readable() const { return {entries_.data(), readable_bytes_}; }
  [[nodiscard]] block::ScatterList writable() const {
    return {entries_.data() + readable_, writable_bytes_};
  }
  /// The last byte that the device may write, as far as the chain could be followed; may be null.
  [[nodiscard]] std::byte* last_writable() const { return last_writable_; }

 private:
  const char* walk(const Ring& ring, std::uint16_t head, const GuestMemory& memory);
  void append(const Descriptor& descriptor, const GuestMemory& memory);

  std::size_t count_ = 0;
  std::size_t readable_ = 0;
  std::uint64_t readable_bytes_ = 0;
  std::uint64_t writable_bytes_ = 0;
  std::byte* last_writable_ = nullptr;
  const char* fault_ = nullptr;
  bool lacks_memory_ = false;
  std::array<block::ScatterEntry, kMaxEntries> entries_;
};

}  // namespace farblock::virtio
