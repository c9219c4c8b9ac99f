// A target's keys, and the rights that go with their names.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "export/acl.h"
#include "farblock/key.h"
#include "farblock/result.h"

namespace farblock::target {

/// How NVMe hosts find one volume.
struct NvmeAccess {
  std::string nqn;                 ///< If it is empty, the volume's identity gives one.
  std::vector<std::string> hosts;  ///< The NQNs of hosts that are let in with no key.

  bool operator==(const NvmeAccess&) const = default;
};

/// One of several keys of one name.
struct RotatingKey {
  NamedKey named;
  std::string file;
  bool is_old = false;  ///< It is not the newest of them.
};

struct AccessConfig {
  /// If it is empty, no key is asked for. During a rotation, one name has several keys.
  std::vector<NamedKey> keys;
  exports::RightsByVolume rights;
  /// Without keys, a loopback port then admits every user, not only the target's own and root.
  /// It also allows UCX's TCP ports, which no key protects.
  bool insecure = false;
  std::map<std::string, NvmeAccess> nvme;  ///< By the volume's name, for those that set any of it.
  std::vector<RotatingKey> rotating_keys;  ///< Only for the status.

  /// Whether a peer that proved `key`, which was named `key_name` then, would be admitted now.
  [[nodiscard]] bool admits(const std::optional<Key>& key, const std::string& key_name) const;
  [[nodiscard]] bool has_several_names() const;
  [[nodiscard]] exports::Acl acl() const;
};

/// Errors: kInvalidArgument for a key's name that is not 1 to 255 printable bytes, one key under
///   two names, a list that names no key of `access`, or one of `volumes` that would be closed.
Result<> check(const AccessConfig& access, std::span<const std::string> volumes = {});

}  // namespace farblock::target
