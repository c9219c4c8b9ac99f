// Sizes and durations as people write and read them.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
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

/// Reads 5 or 0.5 as seconds, and 500ms, 30s, "30 s", 2m, 2min or 1.5h. Only zero gives zero.
/// Errors: kInvalidArgument, in one line that shows the right form.
Result<std::chrono::milliseconds> parse_duration(std::string_view text, bool allow_zero);
/// Rounds `count` as parse_duration() does. Returns nothing if it is out of range.
std::optional<std::chrono::milliseconds> to_milliseconds(double count, bool allow_zero);

}  // namespace farblock
