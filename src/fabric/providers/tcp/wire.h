// What travels on a tcp link: a greeting each way, then frames. With a key, all of it
// is inside TLS, which starts with the first byte.
#pragma once

#include <string_view>

#include "fabric/provider.h"
#include "os/bytes.h"
#include "os/text/units.h"

namespace farblock::fabric::tcp {

/// It is a whole line, so that a server of a text protocol answers at once and is recognised.
inline constexpr std::string_view kGreeting = "farblock/1\r\n";
/// What a listener with keys answers to a greeting that came outside TLS.
inline constexpr std::string_view kKeyNeededLine = "farblock/1 needs a key\r\n";

/// Returns the error for a peer that began with `text`, which is neither of those lines.
Error foreign_greeting(std::string_view text);

/// The frame's head and payload follow, with no padding.
struct FramePrefix {
  Le32 head_bytes;
  Le32 payload_bytes;
};
static_assert(sizeof(FramePrefix) == 8);

/// With this as `head_bytes`, a *batch* follows: `payload_bytes` of whole frames' prefixes and
/// heads, and then those frames' payloads in the same order.
inline constexpr std::uint32_t kBatchMarker = UINT32_MAX;
inline constexpr std::size_t kMaxBatchHeadBytes = 4 * kKiB;

/// From this size a payload is worth a system call of its own, which receives it in place.
inline constexpr std::size_t kBulkPayloadBytes = 32 * kKiB;

inline constexpr std::size_t kFramePayloadBytes = 64 * kKiB;
inline constexpr std::size_t kPlacedPayloadBytes = 1 * kMiB;

}  // namespace farblock::fabric::tcp
