// Measures a volume's used and free space, so that threads which must not block can report it.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "os/clock.h"
#include "volume/volume.h"

namespace farblock::exports {

/// Thread: any.
class SpaceMeter {
 public:
  /// `volume` must last until stop().
  explicit SpaceMeter(volume::Volume& volume) : volume_(&volume) {}
  /// Waits for a measurement that is running. Later ones do nothing.
  void stop();

  // As last measured. Neither blocks.
  [[nodiscard]] std::optional<std::uint64_t> used_bytes() const { return known(used_bytes_); }
  [[nodiscard]] std::optional<std::uint64_t> free_bytes() const { return known(free_bytes_); }

  /// Blocks, unless another thread is at it or it is too soon to ask the storage again.
  void measure();

 private:
  static constexpr std::uint64_t kUnknown = UINT64_MAX;
  static std::optional<std::uint64_t> known(std::uint64_t bytes) {
    return bytes == kUnknown ? std::nullopt : std::optional(bytes);
  }

  std::atomic<std::uint64_t> used_bytes_{kUnknown};
  std::atomic<std::uint64_t> free_bytes_{kUnknown};
  std::mutex measuring_;  // Guards the members below.
  volume::Volume* volume_;
  TimePoint next_at_ = TimePoint::min();
};

using SpaceMeters = std::vector<std::shared_ptr<SpaceMeter>>;

/// Measures on another thread, and waits for a quarter of a second at most. A storage that is
/// slower keeps its earlier figures until it answers.
void measure_space(SpaceMeters meters);

}  // namespace farblock::exports
