// What a target says of the snapshot that a session reads after Attach::kSnapshot.
#pragma once

#include <cstdint>

#include "os/bytes.h"

namespace farblock::protocol {

/// Appended to the reply to such an attach, after Attached and InheritedState.
struct ViewState {
  /// The volume is read-only, so the session reads the volume itself. Only a write mark shows a
  /// change that another program makes.
  static constexpr std::uint32_t kLive = 1;

  Le64 moment = 0;  ///< Never 0. It is the same after a reconnect only if the snapshot is.
  Le64 size_bytes = 0;
  Le32 flags = 0;
  Le32 reserved = 0;
};
static_assert(sizeof(ViewState) == 24);

}  // namespace farblock::protocol
