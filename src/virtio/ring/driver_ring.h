// The driver's side of a virtqueue.
#pragma once

#include <atomic>
#include <cstring>
#include <optional>
#include <utility>

#include "virtio/ring/ring.h"

namespace farblock::virtio {

/// Thread: one. The caller decides which descriptors a chain uses.
class DriverRing {
 public:
  /// `ring` is zeroed memory.
  DriverRing(const Ring& ring, bool event_index) : ring_(ring), event_index_(event_index) {}

  void set_descriptor(std::uint16_t index, const Descriptor& descriptor) const {
    std::memcpy(ring_.table + sizeof(Descriptor) * index, &descriptor, sizeof(descriptor));
  }

  /// Adds a chain to the available ring. The device sees it after publish().
  void offer(std::uint16_t head) { ring_.available_head(offered_++).store(head); }

  /// Returns whether the device must be kicked.
  [[nodiscard]] bool publish() {
    if (offered_ == published_) return false;
    const std::uint16_t before = std::exchange(published_, offered_);
    ring_.available_index().store(published_);
    std::atomic_thread_fence(std::memory_order_seq_cst);
    return event_index_ ? needs_event(ring_.available_event().load(), before, published_)
                        : (ring_.device_flags().load() & Ring::kNoNotify) == 0;
  }

  /// Withdraws all unanswered chains. No device may have the ring, and take_used() must be empty.
  void rewind() {
    offered_ = published_ = used_ = taken_;
    ring_.available_index().store(taken_);
    ring_.used_index().store(taken_);
    ring_.available_event().store(taken_);
    ring_.device_flags().store(0);
  }

  /// Returns the next element as the device wrote it. The caller must check it.
  std::optional<UsedElement> take_used() {
    if (taken_ == used_) used_ = ring_.used_index().load();
    if (taken_ == used_) return std::nullopt;
    return ring_.used_element(taken_++);
  }

  /// Asks to be notified of the next used chain. Returns false if one is waiting already.
  bool arm() {
    if (event_index_) {
      ring_.used_event().store(taken_);
    } else {
      ring_.driver_flags().store(0);
    }
    std::atomic_thread_fence(std::memory_order_seq_cst);
    return ring_.used_index().load() == taken_;
  }

  void disarm() {
    if (event_index_) {
      ring_.used_event().store(taken_ - 1);
    } else {
      ring_.driver_flags().store(Ring::kNoNotify);
    }
  }

 private:
  Ring ring_;
  bool event_index_;
  std::uint16_t offered_ = 0;
  std::uint16_t published_ = 0;
  std::uint16_t used_ = 0;
  std::uint16_t taken_ = 0;
};

}  // namespace farblock::virtio
