// What a pool's volume keeps in memory while it is closed. The rest is in its state file.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "export/export_state.h"

namespace farblock::exports {

class CarriedState {
 public:
  /// Takes it from a volume that is about to be closed. `status` must have had add_counts().
  CarriedState(const ExportState& state, VolumeStatus status);

  /// Gives it to the same volume of the pool, which has just been opened again.
  void restore(ExportState& state) const;
  /// Adds the requests from before the closing to the status of that volume.
  void add_counts(VolumeStatus& status) const;
  /// As it was at the closing.
  [[nodiscard]] const VolumeStatus& status() const { return status_; }

 private:
  VolumeStatus status_;
  std::uint64_t identity_;
  VolumeState stored_;
  bool shows_writers_;  // Another target's writer would change `stored_`.
  std::uint64_t counter_;
  std::uint64_t changes_;
  std::uint64_t claimed_on_;
  TimePoint kept_until_;
  SharedNotes shared_notes_;
  std::map<std::string, Standing> standings_;
};

}  // namespace farblock::exports
