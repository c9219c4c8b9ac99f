// Whether the guest expects each write to be durable when it completes.
#pragma once

#include <cstdint>

namespace farblock::bridge::vhost {

/// A guest chooses once, through the configuration's writeback byte, and neither QEMU nor
/// cloud-hypervisor repeats the choice to a restarted bridge or after a migration. Where the choice
/// may have been made elsewhere, writes go through until a flush shows that the guest knows of a
/// cache.
class WriteCache {
 public:
  /// The values are stored in the in-flight region, and must not change.
  enum class Mode : std::uint8_t { kUnset = 0, kBack = 1, kThrough = 2, kThroughUntilFlush = 3 };

  [[nodiscard]] Mode mode() const { return mode_; }
  [[nodiscard]] bool writes_through() const { return mode_ >= Mode::kThrough; }

  void choose(bool writeback) {
    mode_ = writeback ? Mode::kBack : Mode::kThrough;
    certain_ = true;
  }
  /// Adopts the mode that an earlier bridge stored, unless this one has a mode already.
  void inherit(Mode kept) {
    if (mode_ != Mode::kUnset || kept == Mode::kUnset) return;
    mode_ = kept <= Mode::kThroughUntilFlush ? kept : Mode::kThroughUntilFlush;
    certain_ = true;
  }
  /// `served_elsewhere`: the driver, or its front end, has dealt with another server.
  void note_ring_start(bool served_elsewhere) {
    if (certain_) return;
    if (served_elsewhere) mode_ = Mode::kThroughUntilFlush;
    if (mode_ == Mode::kUnset) mode_ = Mode::kBack;
  }
  void note_flush() {
    if (mode_ == Mode::kThroughUntilFlush) choose(true);
  }

 private:
  Mode mode_ = Mode::kUnset;
  bool certain_ = false;
};

}  // namespace farblock::bridge::vhost
