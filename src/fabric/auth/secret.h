// The state behind a Key and a KeyRing.
#pragma once

#include <algorithm>
#include <array>
#include <mutex>

#include "farblock/key.h"
#include "os/bytes.h"

namespace farblock::detail {

using Digest = std::array<std::byte, 32>;

/// Bytes that are wiped when they are destroyed.
struct Secret {
  Secret() = default;
  Secret(const Secret&) = delete;
  Secret& operator=(const Secret&) = delete;
  ~Secret();

  Digest bytes{};
};

/// The file's secret is not kept. Each use has a key of its own, derived from it by HKDF-SHA-256.
struct KeyState {
  Secret proof;     ///< For challenges.
  Secret identity;  ///< For telling a TLS server which key is meant.
  Secret tls;       ///< The pre-shared key.
  Secret nvme;      ///< For deriving the secrets of NVMe hosts.
};

/// Null means that the listener asks for no key.
using KeySet = std::shared_ptr<const std::vector<NamedKey>>;

struct KeyRingState {
  std::mutex mutex;
  KeySet keys;
};

struct KeyInternals {
  static const KeyState& state(const Key& key) { return *key.state_; }
  static KeySet present(const KeyRing& ring) {
    const std::lock_guard lock(ring.state_->mutex);
    return ring.state_->keys;
  }
};

/// The number of hexadecimal digits that `text` starts with, if they could be half a key or more.
/// Otherwise 0. Messages must not repeat such text.
inline std::size_t leading_key_digits(std::string_view text) {
  const auto digits = std::min(text.find_first_not_of("0123456789abcdefABCDEF"), text.size());
  return digits < kKeyBytes ? 0 : digits;
}

/// HMAC-SHA-256.
Digest keyed_digest(const Secret& key, Bytes message);
/// Compares in constant time.
bool same_bytes(Bytes one, Bytes other);
Digest random_digest();

}  // namespace farblock::detail
