// Whether the guest expects each write to be durable when it completes.
#pragma once

#include <cstdint>

namespace farblock::bridge {

/// A guest says so once, through the configuration's writeback byte, and neither QEMU nor
/// cloud-hypervisor says it again to a restarted bridge or after a migration. Where the choice may
/// have been made elsewhere, writes go through until a flush shows that the guest knows of a cache.
class WriteCache {
 public:
  /// The numbers are kept in the in-flight region.
  enum class Mode : std::uint8_t {
    kUnsettled = 0,
    kBack = 1,
    kThrough = 2,
    kThroughUntilFlush = 3
  };

  [[nodiscard]] Mode mode() const { return mode_; }
  [[nodiscard]] bool writes_through() const { return mode_ >= Mode::kThrough; }

  void choose(bool writeback) {
    mode_ = writeback ? Mode::kBack : Mode::kThrough;
    certain_ = true;
  }
  /// What a predecessor has left.
  void inherit(Mode kept) {
    if (mode_ != Mode::kUnsettled || kept == Mode::kUnsettled) return;
    mode_ = kept <= Mode::kThroughUntilFlush ? kept : Mode::kThroughUntilFlush;
    certain_ = true;
  }
  /// `has_a_past`: the driver, or its front end, has dealt with another server.
  void note_ring_start(bool has_a_past) {
    if (certain_) return;
    if (has_a_past) mode_ = Mode::kThroughUntilFlush;
    if (mode_ == Mode::kUnsettled) mode_ = Mode::kBack;
  }
  void note_flush() {
    if (mode_ == Mode::kThroughUntilFlush) choose(true);
  }

 private:
  Mode mode_ = Mode::kUnsettled;
  bool certain_ = false;
};

}  // namespace farblock::bridge
