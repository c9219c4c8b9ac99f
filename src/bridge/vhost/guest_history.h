// What a bridge knows of its guest's past, by which the target can tell whether the guest's view of
// the volume is still true.
#pragma once

#include <cstdint>
#include <map>
#include <optional>

#include "initiator/session.h"
#include "virtio/ring/ring.h"

namespace farblock::bridge {

/// No front end says whether it stops a device for a pause or for a migration, and none carries a
/// back end's state to another host. But the rings travel in the guest's memory, so both hosts can
/// see where they lie and how far they have been served.
class GuestHistory {
 public:
  /// What outlives the process. All zeros after a reset of the device.
  struct Kept {
    std::uint64_t arrived_at;  ///< The rings' position when they came from another server.
    block::WriteMark read_since;
  };

  /// `kept` must stay valid until the next call. With `fresh` the device has been reset, or is new.
  void keep_in(Kept& kept, bool fresh);

  /// Before a ring starts. `foreign`: another server has served it.
  void note_start(std::uint32_t index, const virtio::Ring& ring, std::uint64_t guest_address,
                  bool foreign);
  void note_stop(std::uint32_t index, std::uint16_t position);
  /// The guest can read from this mark on, with no claim.
  void note_reading(const std::optional<block::WriteMark>& since);
  /// Forgets a mark under which nothing was read.
  void note_no_reads();
  void note_claim();

  /// It has come from another server, and has not had the claim here.
  [[nodiscard]] bool has_migrated() const { return kept_->arrived_at != 0; }
  /// All but the name, `migrated` and `marks_reads`.
  [[nodiscard]] initiator::AttachOptions attach_options(
      initiator::AttachOptions::Access access) const;

 private:
  struct ProviderAddress {
    std::uint64_t guest_address = 0;
    std::uint32_t size = 0;
    std::uint16_t position = 0;
  };

  [[nodiscard]] std::uint64_t guest() const;
  [[nodiscard]] std::uint64_t position() const;

  Kept* kept_ = nullptr;
  std::map<std::uint32_t, ProviderAddress> rings_;
};

}  // namespace farblock::bridge
