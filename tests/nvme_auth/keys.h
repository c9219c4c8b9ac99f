// The keys and names of these tests.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "farblock/key.h"

namespace farblock::target::nvmf {

inline const std::string kHostNqn = "nqn.2026-01.org.example:host";
inline const std::string kDiskNqn = "nqn.2026-01.org.example:disk";

/// Key 0 has the bytes 0 to 31.
inline Key numbered_key(std::size_t number) {
  std::array<std::byte, kKeyBytes> secret{};
  for (std::size_t i = 0; i < secret.size(); ++i) secret.at(i) = static_cast<std::byte>(i);
  secret[0] ^= static_cast<std::byte>(number);
  secret[1] ^= static_cast<std::byte>(number >> 8);
  return Key::from_secret(secret);
}

/// Key 0 is the last, and is named "key0".
inline std::vector<NamedKey> numbered_keys(std::size_t count) {
  std::vector<NamedKey> keys;
  while (count-- != 0) keys.push_back({"key" + std::to_string(count), numbered_key(count)});
  return keys;
}

}  // namespace farblock::target::nvmf
