// What a bridge knows of its guest's past, by which the target can tell whether the guest's view of
// the volume is still true.
#pragma once

#include <cstdint>
#include <map>
#include <optional>

#include "block/write_history.h"
#include "initiator/session.h"
#include "virtio/ring/ring.h"

namespace farblock::bridge::vhost {

/// No front end says whether it stops a device for a pause or for a migration, and none carries a
/// back end's state to another host. But the rings travel in the guest's memory, so both hosts can
/// see where they lie and how far they have been served.
class GuestHistory {
 public:
  /// This outlives the process. It is all zeros after a reset of the device.
  struct PersistentState {
    std::uint64_t arrived_at;  ///< The rings' position when they came from another server.
    block::WriteMark read_since;
  };

  /// `state` must stay valid until the next call. `fresh` means that the device is new or reset.
  void store_in(PersistentState& state, bool fresh);

  /// Call it before a ring starts. `foreign` means that another server has served the ring.
  void note_start(std::uint32_t index, const virtio::Ring& ring, std::uint64_t guest_address,
                  bool foreign);
  void note_stop(std::uint32_t index, std::uint16_t position) { rings_[index].position = position; }
  /// Records the mark from which the guest may have read without the claim.
  void note_reading(const std::optional<block::WriteMark>& since);
  /// Forgets the mark, because nothing was read under it.
  void note_no_reads() { state_->read_since = {}; }
  void note_claim() { *state_ = {}; }

  /// Whether the guest has come from another server, and has not yet had the claim here.
  [[nodiscard]] bool has_migrated() const { return state_->arrived_at != 0; }
  /// Fills in everything but the name, `migrated` and `marks_reads`.
  [[nodiscard]] initiator::AttachOptions attach_options(
      initiator::AttachOptions::Access access) const;

 private:
  struct RingPosition {
    std::uint64_t guest_address = 0;
    std::uint32_t size = 0;
    std::uint16_t position = 0;
  };

  [[nodiscard]] std::uint64_t guest() const;
  [[nodiscard]] std::uint64_t position() const;

  PersistentState* state_ = nullptr;
  std::map<std::uint32_t, RingPosition> rings_;
};

}  // namespace farblock::bridge::vhost
