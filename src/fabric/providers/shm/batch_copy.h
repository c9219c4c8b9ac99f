// Copies the ranges of a batch between our memory and a mapping of the peer's.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "farblock/fabric.h"

namespace farblock::fabric::shm {

enum class Direction : std::uint8_t { kToPeer, kFromPeer };

/// `mapping` is the first byte of the peer's region. Returns how many bytes it copied.
std::size_t copy_ranges(std::byte* mapping, std::span<const BatchRange> ranges,
                        Direction direction);

}  // namespace farblock::fabric::shm
