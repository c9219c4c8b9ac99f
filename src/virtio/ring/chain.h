// A descriptor chain, copied out of a guest's ring once and checked.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "virtio/ring/guest_memory.h"
#include "virtio/ring/ring.h"

namespace farblock::virtio {

/// A piece of a chain that lies within one region.
struct Extent {
  std::byte* data;
  std::uint64_t guest_address;
  std::uint32_t size_bytes;
  std::uint32_t slot;
};

/// Bytes in order, however the driver cut them into descriptors. A view that shrinks as it is used.
class Extents {
 public:
  Extents() = default;
  Extents(std::span<const Extent> extents, std::uint64_t size_bytes)
      : next_(extents.data()), size_bytes_(size_bytes) {}

  [[nodiscard]] std::uint64_t size_bytes() const { return size_bytes_; }
  [[nodiscard]] bool empty() const { return size_bytes_ == 0; }

  /// Takes the next contiguous piece, of up to `limit_bytes`, off the front. Not when empty().
  Extent take_piece(std::uint64_t limit_bytes = UINT64_MAX) {
    const std::uint32_t rest = next_->size_bytes - used_bytes_;
    const auto count =
        static_cast<std::uint32_t>(std::min({std::uint64_t{rest}, size_bytes_, limit_bytes}));
    const Extent piece{next_->data + used_bytes_, next_->guest_address + used_bytes_, count,
                       next_->slot};
    size_bytes_ -= count;
    used_bytes_ = count == rest ? 0 : used_bytes_ + count;
    if (count == rest) ++next_;
    return piece;
  }

  /// Fills `out` from the front; false, taking nothing, if there is too little.
  bool read(std::span<std::byte> out);
  /// Copies as much of `bytes` as fits; how much.
  std::size_t write(Bytes bytes);
  void drop_last_byte() { --size_bytes_; }

 private:
  const Extent* next_ = nullptr;
  std::uint32_t used_bytes_ = 0;  // Of *next_.
  std::uint64_t size_bytes_ = 0;
};

/// Thread: one. It is large, and meant to be used again.
class Chain {
 public:
  static constexpr std::size_t kMaxExtents = 2048;

  /// `head` is below the ring's size. Nothing else is trusted.
  void load(const Ring& ring, std::uint16_t head, const GuestMemory& memory);

  /// What is wrong with the chain; null if nothing is.
  [[nodiscard]] const char* fault() const { return fault_; }
  /// Whether a part of it lies outside guest memory.
  [[nodiscard]] bool lacks_memory() const { return lacks_memory_; }
  [[nodiscard]] Extents readable() const { return {extents(0, readable_), readable_bytes_}; }
  [[nodiscard]] Extents writable() const { return {extents(readable_, count_), writable_bytes_}; }
  /// The last byte that the device may write, as far as the chain could be followed; may be null.
  [[nodiscard]] std::byte* last_writable() const { return last_writable_; }

 private:
  [[nodiscard]] std::span<const Extent> extents(std::size_t begin, std::size_t end) const {
    return {extents_.data() + begin, end - begin};
  }
  const char* walk(const Ring& ring, std::uint16_t head, const GuestMemory& memory);
  void append(const Descriptor& descriptor, const GuestMemory& memory);

  std::size_t count_ = 0;
  std::size_t readable_ = 0;
  std::uint64_t readable_bytes_ = 0;
  std::uint64_t writable_bytes_ = 0;
  std::byte* last_writable_ = nullptr;
  const char* fault_ = nullptr;
  bool lacks_memory_ = false;
  std::array<Extent, kMaxExtents> extents_;
};

}  // namespace farblock::virtio
