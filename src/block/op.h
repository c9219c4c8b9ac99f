// The operations on a block device.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace farblock::block {

/// The values are the native protocol's opcodes, and must not change.
enum class Op : std::uint8_t {
  kRead = 0,
  kWrite = 1,
  kFlush = 2,    ///< Makes every completed write durable, from any queue. It has no range.
  kDiscard = 3,  ///< A hint. Afterwards the content of the range is undefined.
  kWriteZeroes = 4,
};
inline constexpr std::size_t kOpCount = 5;

constexpr std::size_t index_of(Op op) { return static_cast<std::size_t>(op); }

constexpr bool moves_data(Op op) { return op == Op::kRead || op == Op::kWrite; }

constexpr bool changes_volume(Op op) { return op != Op::kRead && op != Op::kFlush; }

/// The name for messages. `op` may be any byte that a peer has sent.
constexpr const char* name_of(Op op) {
  constexpr std::array kNames = {"read", "write", "flush", "discard", "write-zeroes"};
  return index_of(op) < kNames.size() ? kNames[index_of(op)] : "unknown request";
}

}  // namespace farblock::block
