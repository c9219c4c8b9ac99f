// Looking up and checking keys and rights.
#include "target/access.h"

#include <algorithm>

#include "os/error.h"
#include "protocol/native/control.h"
#include "target/claim.h"

namespace farblock::target {
namespace {

bool lists_somebody(const Rights& rights) {
  return !rights.readers.empty() || !rights.writers.empty();
}

// Null if the volume lists nobody.
const Rights* lists_of(const Access& access, const std::string& volume) {
  const auto found = access.rights.find(volume);
  return found != access.rights.end() && lists_somebody(found->second) ? &found->second : nullptr;
}

bool closes_unlisted(const Access& access) {
  return std::any_of(access.rights.begin(), access.rights.end(),
                     [](const auto& entry) { return lists_somebody(entry.second); }) &&
         access.has_several_names();
}

Result<> check_list(const Access& access, const std::string& volume,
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

bool Access::admits(const std::optional<Key>& key, const std::string& key_name) const {
  if (!key) return keys.empty();
  return std::any_of(keys.begin(), keys.end(), [&](const NamedKey& named) {
    return named.name == key_name && named.key == *key;
  });
}

bool Access::has_several_names() const {
  return std::any_of(keys.begin(), keys.end(),
                     [&](const NamedKey& key) { return key.name != keys.front().name; });
}

Right Access::right_of(const std::string& key_name, const std::string& volume) const {
  const Rights* const lists = lists_of(*this, volume);
  if (lists == nullptr) return closes_unlisted(*this) ? Right::kNone : Right::kWrite;
  const auto is_in = [&](const std::vector<std::string>& names) {
    return std::find(names.begin(), names.end(), key_name) != names.end();
  };
  if (is_in(lists->writers)) return Right::kWrite;
  return is_in(lists->readers) ? Right::kRead : Right::kNone;
}

Result<> check(const Access& access, std::span<const std::string> volumes) {
  for (const NamedKey& key : access.keys) {
    if (!protocol::is_initiator_name(key.name)) {
      return fail(Errc::kInvalidArgument,
                  "a key's name has 1 to {} bytes, and no control character: '{}'",
                  protocol::kMaxNameBytes, printable(key.name));
    }
    if (key.name.find(kKeyMark) != std::string::npos) {
      return fail(Errc::kInvalidArgument, "a key's name cannot hold '{}'; rename {}", kKeyMark,
                  printable(key.name));
    }
  }
  FARBLOCK_TRY(KeyRing().replace(access.keys));
  for (const auto& [volume, rights] : access.rights) {
    FARBLOCK_TRY(check_list(access, volume, rights.readers));
    FARBLOCK_TRY(check_list(access, volume, rights.writers));
  }
  if (!closes_unlisted(access)) return {};
  for (const std::string& volume : volumes) {
    if (lists_of(access, volume) != nullptr) continue;
    return fail(
        Errc::kInvalidArgument,
        "volume {} lists no readers or writers, though other volumes do; name the keys that "
        "may use it",
        printable(volume));
  }
  return {};
}

}  // namespace farblock::target
