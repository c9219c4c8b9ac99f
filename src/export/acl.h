// Which key may read or write which volume. Keys appear here only by name.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace farblock::exports {

/// Names of keys. A writer may also read and resize.
struct Rights {
  std::vector<std::string> readers;
  std::vector<std::string> writers;

  [[nodiscard]] bool empty() const { return readers.empty() && writers.empty(); }
};

/// By the volume's name, whether it is served yet or not.
using RightsByVolume = std::map<std::string, Rights>;

enum class Right : std::uint8_t { kNone, kRead, kWrite };

struct Acl {
  RightsByVolume rights;  ///< Only of the volumes that list somebody.
  bool has_keys = false;
  bool has_several_names = false;

  /// A volume that lists nobody is open to every client, unless the keys have several names and
  /// another volume does list somebody. Then it is closed, so that a forgotten list opens nothing.
  [[nodiscard]] Right right_of(const std::string& key_name, const std::string& volume) const {
    const auto found = rights.find(volume);
    if (found == rights.end())
      return has_several_names && !rights.empty() ? Right::kNone : Right::kWrite;
    if (std::ranges::count(found->second.writers, key_name) != 0) return Right::kWrite;
    return std::ranges::count(found->second.readers, key_name) != 0 ? Right::kRead : Right::kNone;
  }
};

}  // namespace farblock::exports
