// Decides how many chunks a distant disk gets in flight.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <vector>

#include "os/clock.h"
#include "tools/copy/chunk.h"

namespace farblock::tools {

/// Beyond kBaseSlots, it allows the chunks that the disk finishes in a round trip, and as many
/// again up to a limit. So the window grows while the distance sets the speed. Once the link or the
/// storage does, only that surplus waits there, in front of other clients' requests. It reads no
/// clock. Thread: one, but any for extra_slots().
class CopyWindow {
 public:
  /// `round_trip` is an upper bound, which later ones lower.
  CopyWindow(Duration round_trip, std::size_t slots)
      : round_trip_(round_trip),
        max_extra_(std::min(slots - kBaseSlots, kMaxExtraSlots)),
        starts_(slots) {}

  void bound_round_trip(Duration bound) { round_trip_ = std::min(round_trip_, bound); }

  void on_started(std::size_t slot, TimePoint now) { starts_[slot] = {now, finished_}; }

  /// `made_request` is false for a chunk that the disk had no part in.
  void on_finished(std::size_t slot, TimePoint now, bool made_request) {
    const Start& start = starts_[slot];
    const Duration latency = now - start.time;
    if (made_request) bound_round_trip(latency);
    auto chunks = static_cast<double>(++finished_ - start.finished);
    if (latency > round_trip_) chunks *= in_seconds(round_trip_) / in_seconds(latency);
    // One slow round trip must not close the window, which takes several to open.
    if (chunks < peak_chunks_ && now - peak_time_ < kPeakRoundTrips * round_trip_) return;
    peak_chunks_ = chunks;
    peak_time_ = now;
    const double wanted = chunks + std::min(chunks, kMaxSurplusChunks);
    extra_ = std::min(static_cast<std::size_t>(wanted), max_extra_);
  }

  [[nodiscard]] std::size_t extra_slots() const { return extra_; }

 private:
  /// With the base slots, this fits in the 16 MiB of staging memory that a target gives a session.
  static constexpr double kMaxSurplusChunks = 24;
  static constexpr int kPeakRoundTrips = 4;

  struct Start {
    TimePoint time;
    std::uint64_t finished = 0;
  };

  Duration round_trip_;
  const std::size_t max_extra_;
  std::vector<Start> starts_;
  std::uint64_t finished_ = 0;
  double peak_chunks_ = 0;
  TimePoint peak_time_;
  std::atomic<std::size_t> extra_ = 0;
};

}  // namespace farblock::tools
