#include "target/access_config.h"

#include <algorithm>

#include "export/claim.h"
#include "os/error.h"
#include "protocol/native/control.h"

namespace farblock::target {
namespace {

Result<> check_list(const AccessConfig& access, const std::string& volume,
                    const std::vector<std::string>& names) {
  for (const std::string& name : names) {
    if (std::none_of(access.keys.begin(), access.keys.end(),
                     [&](const NamedKey& key) { return key.name == name; })) {
      return fail(Errc::kInvalidArgument,
                  "volume {} lists '{}', but no key has that name; add the key or drop the name",
                  printable(volume), printable(name));
    }
  }
  return {};
}

}  // namespace

bool AccessConfig::admits(const std::optional<Key>& key, const std::string& key_name) const {
  if (!key) return keys.empty();
  return std::any_of(keys.begin(), keys.end(), [&](const NamedKey& named) {
    return named.name == key_name && named.key == *key;
  });
}

bool AccessConfig::has_several_names() const {
  return std::any_of(keys.begin(), keys.end(),
                     [&](const NamedKey& key) { return key.name != keys.front().name; });
}

exports::Acl AccessConfig::acl() const {
  exports::Acl acl{rights, !keys.empty(), has_several_names()};
  std::erase_if(acl.rights, [](const auto& entry) { return entry.second.empty(); });
  return acl;
}

Result<> check(const AccessConfig& access, std::span<const std::string> volumes) {
  for (const NamedKey& key : access.keys) {
    if (!protocol::is_initiator_name(key.name)) {
      return fail(Errc::kInvalidArgument,
                  "a key's name has 1 to {} bytes, and no control character: '{}'",
                  protocol::kMaxNameBytes, printable(key.name));
    }
    if (key.name.find(exports::kKeyMark) != std::string::npos) {
      return fail(Errc::kInvalidArgument, "a key's name cannot hold '{}'; rename {}",
                  exports::kKeyMark, printable(key.name));
    }
  }
  FARBLOCK_TRY(KeyRing().replace(access.keys));
  for (const auto& [volume, rights] : access.rights) {
    FARBLOCK_TRY(check_list(access, volume, rights.readers));
    FARBLOCK_TRY(check_list(access, volume, rights.writers));
  }
  const exports::Acl acl = access.acl();
  for (const std::string& volume : volumes) {
    if (acl.rights.contains(volume) || acl.right_of("", volume) != exports::Right::kNone) continue;
    return fail(
        Errc::kInvalidArgument,
        "volume {} lists no readers or writers, though other volumes do; name the keys that "
        "may use it",
        printable(volume));
  }
  return {};
}

}  // namespace farblock::target
