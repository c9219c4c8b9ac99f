// The in-flight region: memory that the front end keeps, so that a restarted back end can resume.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "os/memory/mapping.h"
#include "virtio/ring/ring.h"

namespace farblock::virtio {

/// Records which chains of one ring are in flight. The writer may be killed between any two stores,
/// and the front end can write anything into the memory. Thread: the ring's.
class RingJournal {
 public:
  /// Records nothing.
  RingJournal() = default;
  explicit RingJournal(std::span<std::uint64_t> words) : words_(words.data()) {}

  static constexpr std::size_t words_for(std::size_t ring_size) { return kMarks + ring_size; }

  [[nodiscard]] bool records() const { return words_ != nullptr; }
  /// Whether the ring's last server ended without stopping it.
  [[nodiscard]] bool interrupted() const { return words_ != nullptr && load(kOpen) != 0; }
  /// Returns the heads that the last server took and never published, oldest first.
  std::vector<std::uint16_t> recover(const Ring& ring);
  /// Starts an empty journal, for a ring that was not interrupted.
  void open(const Ring& ring);
  void close() { store(kOpen, 0); }

  void taken(std::uint16_t head) { store(kMarks + head, ++last_mark_); }
  /// After moving the used index, call published() for each head, and then set_used_index().
  void published(std::uint16_t head) { store(kMarks + head, 0); }
  void set_used_index(std::uint16_t used_index) { store(kUsedIndex, used_index); }

 private:
  static constexpr std::size_t kOpen = 0;
  static constexpr std::size_t kUsedIndex = 1;
  static constexpr std::size_t kMarks = 16;  // For each head: when it was taken, or 0.

  [[nodiscard]] std::uint64_t load(std::size_t index) const {
    return __atomic_load_n(words_ + index, __ATOMIC_RELAXED);
  }
  void store(std::size_t index, std::uint64_t value) {
    if (words_ != nullptr) __atomic_store_n(words_ + index, value, __ATOMIC_RELEASE);
  }

  std::uint64_t* words_ = nullptr;
  std::uint64_t last_mark_ = 0;
};

class InFlightRegion {
 public:
  static constexpr std::size_t kDeviceStateBytes = 512;

  static std::uint64_t bytes_for(std::uint32_t rings, std::uint32_t ring_size);

  /// Errors: kInvalidArgument if the memory is too small, or was laid out by another program.
  static Result<std::shared_ptr<InFlightRegion>> adopt(os::Mapping mapping, std::uint32_t rings,
                                                       std::uint32_t ring_size);

  /// Errors: kInvalidArgument if the region was not made for such a ring.
  [[nodiscard]] Result<RingJournal> journal(std::uint32_t ring, std::uint32_t ring_size) const;
  /// Space for the device's own state. It starts as zeros, and is aligned to 64 bytes.
  [[nodiscard]] std::span<std::byte> device_state() const;
  [[nodiscard]] const os::Mapping& mapping() const { return mapping_; }

 private:
  InFlightRegion(os::Mapping mapping, std::uint32_t rings, std::uint32_t ring_size)
      : mapping_(std::move(mapping)), rings_(rings), ring_size_(ring_size) {}

  os::Mapping mapping_;
  std::uint32_t rings_ = 0;
  std::uint32_t ring_size_ = 0;
};

}  // namespace farblock::virtio
