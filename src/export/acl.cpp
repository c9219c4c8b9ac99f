// Looking up a key's right to a volume.
#include "export/acl.h"

#include <algorithm>

namespace farblock::exports {

Right right_of(const RightsByVolume& rights, bool has_several_names, const std::string& key_name,
               const std::string& volume) {
  const auto found = rights.find(volume);
  if (found == rights.end() || found->second.empty()) {
    const auto lists_somebody = [](const auto& entry) { return !entry.second.empty(); };
    return has_several_names && std::ranges::any_of(rights, lists_somebody) ? Right::kNone
                                                                            : Right::kWrite;
  }
  if (std::ranges::count(found->second.writers, key_name) != 0) return Right::kWrite;
  return std::ranges::count(found->second.readers, key_name) != 0 ? Right::kRead : Right::kNone;
}

}  // namespace farblock::exports
