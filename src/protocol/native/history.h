// The messages about a volume's history: whether it was written, and the state of its last writer.
// Most are appended to the bodies in control.h, where an older peer ignores them.
#pragma once

#include <array>
#include <cstdint>

#include "block/write_history.h"
#include "os/bytes.h"

namespace farblock::protocol {

/// In a target's Hello: it has the mark step, and understands all of this file.
inline constexpr std::uint64_t kFeatureHistory = 1;

struct MarkRequest {
  /// The mark should be comparable after a restart of the target, which may cost it a save.
  static constexpr std::uint32_t kLasting = 1;

  Le32 flags = 0;
  Le32 reserved = 0;
};
static_assert(sizeof(MarkRequest) == 8);

using block::WriteMark;  // The body of the reply to kMark.
using block::WriterNote;
using block::Written;
using block::written_between;

/// Appended to an Attach. With a position in its note, the session has the claim but cannot write.
struct AttachConditions {
  /// The guest has run elsewhere, and gets the claim only if it was the last writer.
  static constexpr std::uint32_t kMigrated = 1;

  WriterNote note;
  /// The position of the guest's rings when they came to this initiator; 0 if the guest cannot be
  /// the continuation of a paused writer.
  Le64 started_at = 0;
  WriteMark read_since;  ///< Unless zero: refuse a new claim if there was a write since.
  Le32 flags = 0;
  Le32 reserved = 0;
  std::array<char, 64> host{};  ///< The initiator's host name, for messages. Padded with zeros.
};
static_assert(sizeof(AttachConditions) == 168);

/// Appended to an Attached.
struct InheritedState {
  /// Identifies the record in which the target counts failed syncs; 0 if it needs none. It is part
  /// of the cache epoch, since a target that has lost its record may have forgotten one.
  Le64 record = 0;
  Le32 flags = 0;  ///< WriterNote::flags of the writer that this one continues.
  Le32 reserved = 0;
};
static_assert(sizeof(InheritedState) == 16);

/// The body of kDetach, which may also have none.
struct Detach {
  /// The initiator attaches again at once, so its claim is kept as that of a lost writer is.
  static constexpr std::uint32_t kKeepClaim = 1;

  WriterNote note;
  Le32 flags = 0;
  Le32 reserved = 0;
};
static_assert(sizeof(Detach) == 48);

}  // namespace farblock::protocol
