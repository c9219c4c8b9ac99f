// Pre-shared keys, with which a client and a listener authenticate each other.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "farblock/result.h"

namespace farblock {

namespace detail {
struct KeyState;
struct KeyRingState;
struct KeyInternals;
}  // namespace detail

inline constexpr std::size_t kKeyBytes = 32;
/// The limit on the keys in one KeyRing.
inline constexpr std::size_t kMaxKeys = 1024;

/// A secret that cannot be read back. Copies share it, and it is wiped when the last one goes.
/// Its file holds 64 hexadecimal digits, and no name. Thread: any.
class Key {
 public:
  /// Space around the digits and a byte-order mark are ignored.
  /// Errors: kAccessDenied if others can read or write the file; kNotFound; kInvalidArgument if it
  ///   holds no key. No message quotes the file's contents.
  static Result<Key> load(const std::string& path);
  /// Writes a new random key to a new file that only its owner can read.
  /// Errors: kBusy if `path` exists.
  static Result<Key> generate(const std::string& path);
  /// For programs that keep secrets elsewhere. The bytes must be random, not a password.
  static Key from_secret(std::span<const std::byte, kKeyBytes> secret);

  Key(const Key&) = default;  // In place of a move too, so that no Key is ever empty.
  Key& operator=(const Key&) = default;
  ~Key() = default;

  /// Whether the secrets are the same.
  bool operator==(const Key& other) const;

 private:
  friend struct detail::KeyInternals;
  explicit Key(std::shared_ptr<const detail::KeyState> state) : state_(std::move(state)) {}
  std::shared_ptr<const detail::KeyState> state_;
};

/// The listener's name for whoever holds the key. The name is never sent.
struct NamedKey {
  std::string name;
  Key key;
};

/// The keys that listeners accept. Copies share one set. Thread: any.
class KeyRing {
 public:
  /// Until the first replace(), its listeners ask for no key, and refuse a client that has one.
  KeyRing();
  KeyRing(const KeyRing&) = default;
  KeyRing& operator=(const KeyRing&) = default;
  ~KeyRing() = default;

  /// From now on only holders of these keys can connect; if there are none, nobody can. Existing
  /// connections stay. Two keys may have one name, for rotation.
  /// Errors: kInvalidArgument for an empty name, one key under two names, or more than kMaxKeys.
  ///   The set is then as it was.
  Result<> replace(const std::vector<NamedKey>& keys);

  /// Returns nothing if `key` is not in the set now.
  [[nodiscard]] std::optional<std::string> name_of(const Key& key) const;

 private:
  friend struct detail::KeyInternals;
  std::shared_ptr<detail::KeyRingState> state_;
};

}  // namespace farblock
