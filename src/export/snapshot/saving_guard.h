// Holds each change of a volume back until the units that it touches are saved.
#pragma once

#include <condition_variable>
#include <mutex>
#include <optional>
#include <vector>

#include "export/exported_volume.h"
#include "export/snapshot/copy_file.h"
#include "export/snapshot/unit_set.h"
#include "os/clock.h"

namespace farblock::exports::snapshots {

inline Error cancelled() { return {Errc::kCancelled, "the snapshot was cancelled"}; }

/// A derived class does the saving. A unit is saved once, and one that is not saved has not changed
/// since the moment. Once the snapshot has failed, every change is admitted. Thread: any.
class SavingGuard : public ChangeGuard {
 public:
  bool admits(std::uint64_t offset_bytes, std::uint64_t length_bytes) final;
  [[nodiscard]] std::uint64_t unit_bytes() const override { return unit_bytes_; }

  /// Fails the snapshot, unless it has ended already. Does not block.
  void abandon(Error why);
  /// The first failure. Does not block.
  [[nodiscard]] Result<> outcome() const;
  /// Returns the final outcome(). After a failure it first gives the file's space back.
  Result<> conclude();

 protected:
  /// What a waiting change needs.
  struct Demand {
    Range units;
    Range rest;  ///< From the first of them that is not saved.
    TimePoint since;
  };

  /// `source` and `file` must outlive it.
  SavingGuard(ExportedVolume& source, std::uint64_t size_bytes, std::uint64_t unit_bytes,
              CopyFile& file);

  // The caller of these holds `mutex_`.

  /// May save units in the course of admits(), if that cannot block.
  virtual void save_without_waiting(Range /*units*/) {}
  /// Has the derived class's threads look at ended() again.
  virtual void on_ended() {}
  [[nodiscard]] bool ended() const { return failure_ || concluded_; }
  void fail_locked(Error why);
  /// Oldest first. Call it after each step: it tells the gate of progress, and fails the snapshot
  /// if one has waited too long.
  std::vector<Demand> demands();

  ExportedVolume& source_;
  const std::uint64_t size_bytes_;
  const std::uint64_t unit_bytes_;
  CopyFile& file_;

  mutable std::mutex mutex_;
  std::condition_variable demanded_;  ///< There is a new demand, or the snapshot has ended.
  UnitSet saved_;

 private:
  std::vector<Demand> demands_;
  std::optional<Error> failure_;
  TimePoint progress_told_at_;
  bool concluded_ = false;
};

}  // namespace farblock::exports::snapshots
