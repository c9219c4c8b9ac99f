// What a target and an initiator tell each other of a volume's past: whether it was written, and
// where its last writer stood. An older peer ignores what is appended to a body that it knows.
#pragma once

#include <array>
#include <cstdint>

#include "os/bytes.h"

namespace farblock::protocol {

/// In a target's Hello: it has the mark step, and understands all of this file.
inline constexpr std::uint64_t kFeatureHistory = 1;

/// The body of kMark.
struct MarkRequest {
  /// The mark should be comparable after a restart of the target, which may cost it a save.
  static constexpr std::uint32_t kLasting = 1;

  Le32 flags = 0;
  Le32 reserved = 0;
};
static_assert(sizeof(MarkRequest) == 8);

/// The body of the reply to kMark: how far the volume has been written. All zeros say nothing.
struct WriteMark {
  static constexpr std::uint32_t kChanging = 1;  ///< A change was under way.
  static constexpr std::uint32_t kClaimed = 2;

  Le64 identity = 0;
  Le64 counter = 0;  ///< Names the count in `changes`; 0 if this target does not see all changes.
  Le64 changes = 0;
  Le64 generation = 0;
  Le64 stamp = 0;  ///< Stays the same until the next writer attaches; 0 if one is attached.
  Le32 flags = 0;
  Le32 reserved = 0;
};
static_assert(sizeof(WriteMark) == 48);

enum class Written : std::uint8_t { kNo, kYes, kUnknown };

constexpr Written written_between(const WriteMark& earlier, const WriteMark& later) {
  if (earlier.identity == 0 || earlier.identity != later.identity) return Written::kUnknown;
  if (earlier.counter != 0 && earlier.counter == later.counter) {
    const bool changing = (earlier.flags & WriteMark::kChanging) != 0;
    return changing || earlier.changes != later.changes ? Written::kYes : Written::kNo;
  }
  return earlier.stamp != 0 && earlier.stamp == later.stamp ? Written::kNo : Written::kUnknown;
}

/// What a writer leaves with the target for its continuation on another host.
struct WriterNote {
  static constexpr std::uint32_t kUnflushed = 1;  ///< It has writes that the epoch below must keep.
  static constexpr std::uint32_t kLost = 2;       ///< Its next flush has to fail.

  Le64 guest = 0;     ///< A hash of where the guest's first ring lies; 0 for any other writer.
  Le64 position = 0;  ///< A hash of where its rings stand while it is paused; otherwise 0.
  Le64 boot = 0;
  Le64 failed_syncs = 0;
  Le32 flags = 0;
  Le32 reserved = 0;
};
static_assert(sizeof(WriterNote) == 40);

/// Appended to an Attach. With a position in its note, the session holds the claim and cannot
/// write.
struct AttachTerms {
  /// The guest has run elsewhere, and gets the claim only if it was the last writer.
  static constexpr std::uint32_t kMigrated = 1;

  WriterNote note;
  /// The position of the guest's rings when they came to this initiator; 0 if the guest cannot be
  /// the continuation of a paused writer.
  Le64 started_at = 0;
  WriteMark read_since;  ///< If it says anything: refuse a new claim if there was a write since.
  Le32 flags = 0;
  Le32 reserved = 0;
  std::array<char, 64>
      host{};  ///< The initiator's host name, padded with zeros. Only for messages.
};
static_assert(sizeof(AttachTerms) == 168);

/// Appended to an Attached.
struct Inheritance {
  /// Names the record in which the target counts failed syncs; 0 if it needs none. It is part of
  /// the cache epoch, since a target that has lost its record may have forgotten one.
  Le64 record = 0;
  Le32 flags = 0;  ///< WriterNote::flags of the writer that this one continues.
  Le32 reserved = 0;
};
static_assert(sizeof(Inheritance) == 16);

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
