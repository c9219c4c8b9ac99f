// The shared memory of an shm link, and the control messages on its socket. The peer can write any
// of it at any time, so a value is loaded once and checked before it is used.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "fabric/provider.h"
#include "os/bytes.h"
#include "os/text/units.h"

namespace farblock::fabric::shm {

inline constexpr std::uint32_t kVersion = 1;
inline constexpr std::size_t kFramePayloadBytes = 8 * kKiB;

inline constexpr std::size_t kCellBytes = 64;
inline constexpr std::size_t kRingCells = 800;
inline constexpr std::size_t kMaxRecordCells =
    1 + (kMaxFrameHeadBytes + kFramePayloadBytes) / kCellBytes;

/// A record starts in a cell's first word, and runs on through as many cells as it needs.
struct Cell {
  std::atomic<std::uint64_t> word;
  std::array<std::byte, kCellBytes - sizeof(word)> rest;
};

/// Frames in one direction. A record never wraps: the last one of a lap uses the extra cells.
struct Ring {
  /// How many cells the reader has consumed. It lags, so that the cache line seldom changes cores.
  alignas(kFalseSharingBytes) std::atomic<std::uint64_t> consumed;
  alignas(kFalseSharingBytes) std::array<Cell, kRingCells + kMaxRecordCells> cells;
};

/// One exported region. The accessor sets the `hazard` flag, fences, and checks `id`. To revoke,
/// the owner clears `id`, fences, and checks `hazard`. So at least one of them sees the other.
struct Grant {
  std::atomic<std::uint32_t> id;
  std::atomic<std::uint32_t> hazard;
};

inline constexpr std::size_t kMaxGrants = 640;

// Reasons to wake an end that is not polling.
inline constexpr std::uint32_t kWakeForFrames = 1;
inline constexpr std::uint32_t kWakeForRoom = 2;
inline constexpr std::uint32_t kWakeForHazards = 4;

struct Side {
  /// Zero while this end polls. To wake it, the peer clears this and sends a doorbell.
  alignas(kFalseSharingBytes) std::atomic<std::uint32_t> wake_for;
  /// Set when this end writes no more frames, uses no region, and has revoked all its grants.
  std::atomic<std::uint32_t> closed;
  alignas(kFalseSharingBytes) std::array<Grant, kMaxGrants> grants;  ///< Of its own regions.
  Ring outgoing;
};

/// The connecting end creates it, filled with zeros.
struct Layout {
  Side connector;
  Side acceptor;
};
static_assert(sizeof(Layout) <= 128 * kKiB);
static_assert(std::atomic<std::uint64_t>::is_always_lock_free);

/// One packet on the socket.
struct ControlMessage {
  /// Carries the Layout's descriptor and kVersion. It comes first, or right after authentication,
  /// and is answered only if the version differs.
  static constexpr std::uint32_t kHello = 0x6b6c6266;
  static constexpr std::uint32_t kDoorbell = 1;
  /// Carries a region's descriptor and its grant's id.
  static constexpr std::uint32_t kRegion = 2;
  /// A ProofMessage follows. No descriptor is exchanged until both ends are authenticated.
  static constexpr std::uint32_t kProof = 3;

  Le32 kind;
  Le32 value;
};
static_assert(sizeof(ControlMessage) == 8);

/// The content of Export::rkey.
struct PackedRkey {
  Le32 id;
  Le32 grant_index;
  Le64 fd_offset_bytes;
};
static_assert(sizeof(PackedRkey) == 16);

}  // namespace farblock::fabric::shm
