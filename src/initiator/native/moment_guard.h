// Keeps a disk that was opened with DiskOptions::snapshot on one moment of its volume.
#pragma once

#include <cstdint>
#include <optional>

#include "block/write_history.h"
#include "protocol/native/control.h"
#include "protocol/native/view.h"

namespace farblock::initiator::native {

/// After a reconnect the target may have another snapshot. That shows the same as the first if the
/// volume was not written between a mark from before the first, and a mark from after the new one.
/// A mark from after the first tells whether the one before it describes that snapshot.
/// It does no I/O. Thread: the session's strand.
class MomentGuard {
 public:
  /// Whether note_first_mark() must come before the attach on this connection.
  [[nodiscard]] bool needs_first_mark() const { return needs_first_mark_; }
  void note_first_mark(const block::WriteMark& mark);
  /// Until an attach has succeeded, the next connection may lead to another volume.
  void note_disconnect() { needs_first_mark_ = view_.moment == 0; }

  /// Takes the reply to an attach. Returns false if confirm() must come before the session is used.
  /// Errors: kProtocol.
  Result<bool> note_attached(const protocol::Control& reply,
                             const protocol::VolumeDescriptor& volume);
  /// Errors: kDataLost.
  Result<> confirm(const block::WriteMark& mark);

  /// After an attach: the size at the first moment.
  [[nodiscard]] std::uint64_t size_bytes() const { return view_.size_bytes; }
  /// After an attach: what every write mark of the disk is, or nothing if the target must be asked.
  [[nodiscard]] std::optional<block::WriteMark> fixed_mark(std::uint64_t identity) const;

 private:
  bool needs_first_mark_ = true;
  block::WriteMark first_mark_;   // From before the first moment.
  block::WriteMark second_mark_;  // From after it.
  protocol::ViewState view_;      // Of the first attach.
  protocol::ViewState offered_;   // Of the last.
  std::uint64_t confirmed_ = 0;   // The last moment that is known to show the same.
};

}  // namespace farblock::initiator::native
