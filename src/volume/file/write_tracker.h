// Counts the changes to a file, and remembers where the last writes went.
#pragma once

#include <array>
#include <atomic>
#include <optional>

#include "os/clock.h"
#include "volume/identity/change_stamp.h"
#include "volume/per_worker.h"
#include "volume/volume.h"

namespace farblock::volume {

/// Each worker has a Tally of its own, and a reader adds them up. Thread: any. No call blocks.
class WriteTracker {
 public:
  class Tally {
   public:
    void begin() { ++begun_; }
    /// A change may end on another Tally than the one that it began on.
    void end() { ++ended_; }
    /// Call it between begin() and end() of a write that goes ahead.
    void note_write(std::uint64_t offset_bytes, TimePoint now);

   private:
    friend class WriteTracker;
    struct Write {
      std::atomic<TimePoint> time{};
      std::atomic<std::uint64_t> offset_bytes{0};
    };

    std::atomic<std::uint64_t> begun_{0};
    std::atomic<std::uint64_t> ended_{0};
    std::atomic<std::uint64_t> noted_{0};
    std::array<Write, LastWrites::kCount> last_;
  };

  /// `earlier` are the last writes until there are new ones.
  explicit WriteTracker(const LastWrites::Offsets& earlier);

  [[nodiscard]] Tally& of_this_worker() { return workers_.own(); }
  /// For all threads that are not workers.
  [[nodiscard]] Tally& shared() { return shared_; }

  /// How many changes there have been, or nothing while one is under way. It sees every begin()
  /// that precedes it in the order of sequentially consistent operations.
  [[nodiscard]] std::optional<std::uint64_t> settled_count() const;
  /// The newest first.
  [[nodiscard]] LastWrites::Offsets last_offsets() const;

 private:
  template <typename Visit>
  void for_each(Visit visit) const {
    visit(shared_);
    workers_.for_each(visit);
  }

  PerWorker<Tally> workers_;
  alignas(kFalseSharingBytes) Tally shared_;
};

}  // namespace farblock::volume
