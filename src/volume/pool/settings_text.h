// A volume's settings as a pool stores them: TOML that an operator may edit.
#pragma once

#include <string>
#include <string_view>

#include "volume/pool/pool.h"

namespace farblock::volume {

inline constexpr std::size_t kMaxSettingsBytes = 65536;

/// Leaves out what has its default value. Ends in a newline.
std::string to_text(const PoolSettings& settings);

/// The id is 0 if the text has none. `file`, if given, receives the key that only a folder's pool
/// uses. Errors: kInvalidArgument, with the line, for anything that is not understood.
Result<PoolSettings> parse_settings(std::string_view text, std::string* file = nullptr);

/// Errors: kInvalidArgument if parse_settings() would not give these settings back.
Result<> check_storable(const PoolSettings& settings);

}  // namespace farblock::volume
