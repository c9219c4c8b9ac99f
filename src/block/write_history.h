// Records of how far a volume has been written, and of where its last writer stood. Both travel
// between hosts and are stored, so their layout is fixed.
#pragma once

#include <cstdint>

#include "os/bytes.h"

namespace farblock::block {

/// Two marks tell whether a volume was written between them. One of all zeros says nothing.
struct WriteMark {
  static constexpr std::uint32_t kChanging = 1;  ///< A change was in flight.
  static constexpr std::uint32_t kClaimed = 2;

  Le64 identity = 0;
  Le64 counter = 0;  ///< Identifies the count in `changes`; 0 if the target misses some changes.
  Le64 changes = 0;
  Le64 generation = 0;
  Le64 stamp = 0;  ///< Stays the same until the next writer attaches; 0 while one is attached.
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

/// What a writer leaves with the target, so that it can continue on another host.
struct WriterNote {
  static constexpr std::uint32_t kUnflushed = 1;  ///< It has unflushed writes in the epoch below.
  static constexpr std::uint32_t kLost = 2;       ///< Its next flush has to fail.

  Le64 guest = 0;     ///< A hash of the address of the guest's first ring; 0 if it is no guest.
  Le64 position = 0;  ///< A hash of its rings' indexes while it is paused; otherwise 0.
  Le64 boot = 0;
  Le64 failed_syncs = 0;
  Le32 flags = 0;
  Le32 reserved = 0;
};
static_assert(sizeof(WriterNote) == 40);

}  // namespace farblock::block
