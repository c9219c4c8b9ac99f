// The wire format of a verbs link, below the fabric's frames.
#pragma once

#include <cstdint>

#include "fabric/provider.h"
#include "os/bytes.h"

namespace farblock::fabric::verbs {

inline constexpr std::uint32_t kMagic = 0x76626166;  // "fabv"
inline constexpr std::uint16_t kVersion = 1;

inline constexpr std::uint16_t kHasImmediates = 1;
/// The sender's address has a RoCE v2 GID.
inline constexpr std::uint16_t kHasRoceV2 = 2;
/// The sender has a key, and can reconnect once it is authenticated. See setup/cm_handshake.h.
inline constexpr std::uint16_t kSupportsCookies = 4;
/// The sender can use no region on this connection, so it wants the second one.
inline constexpr std::uint16_t kIsIsolated = 8;
inline constexpr std::uint16_t kHasAtomics = 16;

enum class RejectReason : std::uint16_t { kUnstated, kDevice, kNoResources };

/// The private data of a connect, an accept and a reject.
struct Hello {
  Le32 magic = kMagic;
  Le16 version = kVersion;
  Le16 reject_reason = 0;  ///< In a reject.
  Le16 capabilities = 0;
  Le16 credits = 0;             ///< Receives that are posted for the peer's messages.
  std::uint8_t mtu = 0;         ///< An ibv_mtu.
  std::uint8_t read_depth = 0;  ///< Outstanding reads, in each direction.
  Le16 reserved = 0;
};
static_assert(sizeof(Hello) == 16 && WireStruct<Hello>);

inline Hello rejection(RejectReason reason) {
  return {.reject_reason = static_cast<std::uint16_t>(reason)};
}

/// Follows the Hello. The accept of a first connection has both random numbers. The request for
/// the second has only `request`, and its accept only `answer`. Zero stands for none.
struct Cookie {
  Le64 request = 0;
  Le64 answer = 0;
};

struct PrivateData {
  Hello hello;
  Cookie cookie;
};
// A request on InfiniBand or RoCE has room for 56 bytes.
static_assert(sizeof(PrivateData) == 32 && WireStruct<PrivateData>);

enum class MessageKind : std::uint16_t {
  kFrame,      ///< Its head and its payload follow.
  kImmediate,  ///< An ImmediateBody follows, for a write that took several work requests.
  kCredits,    ///< Nothing follows, and it costs no credit.
};

/// Starts every send.
struct MessageHeader {
  Le16 kind = 0;
  Le16 credits = 0;  ///< More messages that the receiver of this one may send.
  Le32 head_bytes = 0;
};
static_assert(sizeof(MessageHeader) == 8);

struct ImmediateBody {
  Le64 size_bytes = 0;
  Le32 immediate = 0;
  Le32 reserved = 0;
};
static_assert(sizeof(ImmediateBody) == 16);

struct PackedRkey {
  /// The device takes atomics on this region, if both ends have kHasAtomics.
  static constexpr std::uint32_t kTakesAtomics = 1;

  Le64 address = 0;
  Le32 rkey = 0;
  Le32 flags = 0;
};
static_assert(sizeof(PackedRkey) == 16);

inline constexpr std::size_t kCacheLineBytes = 64;

/// The size of every receive buffer.
inline constexpr std::size_t kMessageBytes =
    round_up(sizeof(MessageHeader) + kMaxFrameHeadBytes + kMinFramePayloadBytes, kCacheLineBytes);

}  // namespace farblock::fabric::verbs
