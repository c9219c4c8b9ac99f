// What the two ends of an shm link share: its memory, and the notes on its socket. The peer can
// write any of it at any time, so a value is loaded once and checked before it is used.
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

/// Frames in one direction. A record never wraps: the last of a lap runs into the extra cells.
struct Ring {
  /// How many cells the reader is done with. It lags, so that this line seldom changes hands.
  alignas(kFalseSharingBytes) std::atomic<std::uint64_t> consumed;
  alignas(kFalseSharingBytes) std::array<Cell, kRingCells + kMaxRecordCells> cells;
};

/// One exported region. The accessor sets `mark`, fences, and then checks `id`; the owner clears
/// `id`, fences, and then checks `mark`. So at least one of them sees the other.
struct Grant {
  std::atomic<std::uint32_t> id;
  std::atomic<std::uint32_t> mark;
};

inline constexpr std::size_t kMaxGrants = 640;

// Reasons to wake an end that is not polling.
inline constexpr std::uint32_t kWakeForFrames = 1;
inline constexpr std::uint32_t kWakeForRoom = 2;
inline constexpr std::uint32_t kWakeForMarks = 4;

/// One end's half.
struct Side {
  /// Zero while it polls. The peer clears it and sends Note::kBell.
  alignas(kFalseSharingBytes) std::atomic<std::uint32_t> wake_for;
  /// It writes no more frames and holds no mark, and all its grants are revoked.
  std::atomic<std::uint32_t> closed;
  alignas(kFalseSharingBytes) std::array<Grant, kMaxGrants> grants;  ///< Of its own regions.
  Ring outgoing;
};

/// Made by the connecting end. All zeros is its first state.
struct Layout {
  Side connector;
  Side acceptor;
};
static_assert(sizeof(Layout) <= 128 * kKiB);
static_assert(std::atomic<std::uint64_t>::is_always_lock_free);

/// One packet on the socket.
struct Note {
  /// With the Layout's descriptor and kVersion: first, or after the proof of a key. It is answered
  /// only if the version differs.
  static constexpr std::uint32_t kHello = 0x6b6c6266;
  static constexpr std::uint32_t kBell = 1;
  /// With a region's descriptor and its grant's id.
  static constexpr std::uint32_t kRegion = 2;
  /// A ProofMessage follows. No descriptor is sent or taken until both ends have passed.
  static constexpr std::uint32_t kProof = 3;

  Le32 kind;
  Le32 value;
};
static_assert(sizeof(Note) == 8);

/// Export::key.
struct RegionKey {
  Le32 id;
  Le32 grant_index;
  Le64 fd_offset_bytes;
};
static_assert(sizeof(RegionKey) == 16);

}  // namespace farblock::fabric::shm
