// What a session asks of its next attaches.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "os/clock.h"
#include "protocol/native/history.h"

namespace farblock::initiator {

struct Wish {
  enum class Access : std::uint8_t {
    kRead,
    kWrite,
    /// Keeps the claim, but cannot write, and yields to the same guest on another host. The session
    /// then goes on as a reader, and is refused when it next asks to write.
    kPause,
    /// The same for a guest whose rings run, so losing the claim ends the session.
    kStandBy,
  };

  Access access = Access::kRead;
  /// To attach under; empty for the disk's own.
  std::string name;
  /// See protocol::WriterNote. The position is where the rings stand, if they are stopped.
  std::uint64_t guest = 0;
  std::uint64_t position = 0;
  /// See protocol::AttachTerms.
  std::uint64_t started_at = 0;
  /// Set for a guest that has run elsewhere: how long to wait for its source to pause. No request
  /// is sent meanwhile, and the session ends if the guest does not get the claim.
  std::optional<Duration> migrated;
  /// The guest has read the volume with no claim, from this mark on.
  std::optional<protocol::WriteMark> read_since;
  /// Take such a mark before attaching as a reader, if there is none.
  bool marks_reads = false;
};

}  // namespace farblock::initiator
