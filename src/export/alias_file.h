// Which volume each path of a stateless client last found under a name that can come to mean
// another one. Each such name has a file in the state folder, which targets may share.
//
// Thread: any. The functions block, and what they record is durable on return.
#pragma once

#include <cstdint>
#include <string>

#include "farblock/result.h"

namespace farblock::exports {

/// After more paths than this, each one that is not recorded counts as having used another volume.
inline constexpr std::size_t kMaxAliasPaths = 255;

struct AliasUse {
  std::string alias;
  std::string holder;
  std::string path;
};

/// Does not block.
std::string alias_path(const std::string& state_folder, const std::string& alias);

/// Returns whether the path has last used another volume. If not, it records this one. A path that
/// is new may be an old one with another address, so it is judged by the client's other paths.
Result<bool> check_alias(const std::string& state_folder, const AliasUse& use,
                         std::uint64_t identity);
/// Records that the path knows the alias to mean this volume.
Result<> confirm_alias(const std::string& state_folder, const AliasUse& use,
                       std::uint64_t identity);

}  // namespace farblock::exports
