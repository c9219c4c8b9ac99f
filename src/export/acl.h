// Which key may read or write which volume. Keys appear here only by name.
#pragma once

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

/// A volume that lists nobody is open to every client, unless the keys have several names and
/// another volume does list somebody. Then it is closed, so that a forgotten list opens nothing.
Right right_of(const RightsByVolume& rights, bool has_several_names, const std::string& key_name,
               const std::string& volume);

struct Acl {
  RightsByVolume rights;  ///< Lookups are fastest if it has no empty entries.
  bool has_keys = false;
  bool has_several_names = false;

  [[nodiscard]] Right right_of(const std::string& key_name, const std::string& volume) const {
    return exports::right_of(rights, has_several_names, key_name, volume);
  }
};

}  // namespace farblock::exports
