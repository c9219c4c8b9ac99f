// Sizes as people write and read them.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "farblock/result.h"

namespace farblock {

inline constexpr std::uint64_t kKiB = 1024;
inline constexpr std::uint64_t kMiB = 1024 * kKiB;
inline constexpr std::uint64_t kGiB = 1024 * kMiB;

/// Reads 4096, 4k, 4K, 4KiB, "4 KiB" or 1.5G, in any letter case. Units are powers of 1024, so
/// 4KB is refused as ambiguous.
Result<std::uint64_t> parse_size(std::string_view text);

/// "4 KiB" or "1.5 GiB"; "511 bytes" below 1 KiB. May round.
std::string format_size(std::uint64_t size_bytes);

}  // namespace farblock
