// The active message that carries frames: a MessageHeader, then for each frame a FrameHeader, its
// head and its payload. A message with no frame is the sender's last: it has closed the link.
#pragma once

#include <cstddef>

#include "fabric/provider.h"

namespace farblock::fabric::ucx {

struct MessageHeader {
  Le64 label;     ///< Random for each link and direction. It labels the sender's rkeys.
  Le64 sequence;  ///< From 0. UCX promises no order.
};
static_assert(sizeof(MessageHeader) == 16);

struct FrameHeader {
  Le16 head_bytes;
  Le16 payload_bytes;
};
static_assert(sizeof(FrameHeader) == 4);

// With UCX's own header each fits one segment, which UCX delivers without allocating. On TCP a
// message costs a system call.
inline constexpr std::size_t kRdmaMessageBytes = 8000;
inline constexpr std::size_t kMessageBytes = 32000;

inline constexpr std::size_t kFramePayloadBytes = 7168;
static_assert(sizeof(MessageHeader) + sizeof(FrameHeader) + kMaxFrameHeadBytes +
                  kFramePayloadBytes <=
              kRdmaMessageBytes);

}  // namespace farblock::fabric::ucx
