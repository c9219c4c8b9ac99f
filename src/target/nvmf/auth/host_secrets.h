// The secrets that a key gives one NVMe host. Hosts store them, so the derivation must never
// change. docs/security.md specifies it.
#pragma once

#include <string>
#include <string_view>

#include "farblock/key.h"
#include "target/nvmf/auth/hmac.h"

namespace farblock::target::nvmf {

enum class SecretUse : std::uint8_t {
  kHost,        ///< The host's secret in DH-HMAC-CHAP.
  kController,  ///< The controller's secret in DH-HMAC-CHAP.
  kTls,         ///< What NVMe/TCP calls the configured PSK.
};

/// `sha256` must use that hash.
HashValue host_secret(Hmac& sha256, const Key& key, SecretUse use, std::string_view host_nqn);

/// The secret as nvme-cli and SPDK take it: DHHC-1:00:...: or NVMeTLSkey-1:01:...:
std::string host_secret_text(const Key& key, SecretUse use, std::string_view host_nqn);

}  // namespace farblock::target::nvmf
