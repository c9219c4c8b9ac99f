// Who may use which volume.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "farblock/key.h"
#include "farblock/result.h"

namespace farblock::target {

/// Names of keys. A writer may also read and resize.
struct Rights {
  std::vector<std::string> readers;
  std::vector<std::string> writers;
};

enum class Right : std::uint8_t { kNone, kRead, kWrite };

/// A volume that lists nobody is open to all who get in, unless the keys have several names and
/// another volume does list somebody: then it is closed, so that a forgotten list opens nothing.
struct Access {
  /// Empty: no key is asked for. Keys of one name are one client's, during a rotation.
  std::vector<NamedKey> keys;
  /// By the volume's name, whether it is served yet or not.
  std::map<std::string, Rights> rights;
  /// With no key, a loopback port admits every user, and not only the target's own and root.
  /// It also allows UCX's TCP ports, which no key protects.
  bool insecure = false;

  /// Whether a peer that proved `key`, then named `key_name`, would get in under that name now.
  [[nodiscard]] bool admits(const std::optional<Key>& key, const std::string& key_name) const;
  [[nodiscard]] bool has_several_names() const;
  [[nodiscard]] Right right_of(const std::string& key_name, const std::string& volume) const;
};

/// Errors: kInvalidArgument for a key's name that is not 1 to 255 printable bytes, one key under
/// two
///   names, a list that names no key of `access`, or one of `volumes` that would be closed.
Result<> check(const Access& access, std::span<const std::string> volumes = {});

}  // namespace farblock::target
