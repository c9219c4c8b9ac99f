// NVMe/TCP's pre-shared keys for TLS: their identities, and which of our keys a host's comes from.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "farblock/key.h"
#include "target/nvmf/auth/hmac.h"

namespace farblock::target::nvmf {

/// "NVMe0R01 HOST SUBSYSTEM", or in version 1 "NVMe1R01 HOST SUBSYSTEM DIGEST".
struct PskIdentity {
  /// Returns nothing for other text, as for a key that uses SHA-384 or is not a retained one.
  static std::optional<PskIdentity> parse(std::string_view text);

  std::string text;
  std::string host_nqn;
  std::string subsystem_nqn;
  std::string digest;  ///< Empty in version 0.
};

/// One pre-shared key that a ClientHello offers.
struct PskOffer {
  /// Takes the first offer whose identity can be ours. `hello` is the whole handshake message, and
  /// `extension` is the content of its last extension, pre_shared_key.
  static std::optional<PskOffer> parse(Bytes hello, Bytes extension);

  PskIdentity identity;
  HashValue hello_hash;  ///< Of the part that binders cover.
  std::string binder;    ///< An HMAC of that hash, with a key made from the PSK.
};

struct PskMatch {
  NamedKey key;
  HashValue psk;
};

/// An identity does not say which key a host's secret comes from, nor how the host's software
/// derives a PSK from it. So this tries each against the binder, which holds only for a first
/// ClientHello. A match proves nothing yet, because a ClientHello can be replayed.
std::optional<PskMatch> find_psk(const PskOffer& offer, std::span<const NamedKey> keys);

}  // namespace farblock::target::nvmf
