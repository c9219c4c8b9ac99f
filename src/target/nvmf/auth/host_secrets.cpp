#include "target/nvmf/auth/host_secrets.h"

#include <isa-l/crc.h>

#include "fabric/auth/secret.h"

namespace farblock::target::nvmf {

HashValue host_secret(Hmac& sha256, const Key& key, SecretUse use, std::string_view host_nqn) {
  constexpr std::array<std::string_view, 3> kLabels{"host ", "controller ", "tls "};
  // HKDF-Expand, for one block.
  return sha256(farblock::detail::KeyInternals::state(key).nvme.bytes,
                {bytes_of_text(kLabels.at(static_cast<std::size_t>(use))), bytes_of_text(host_nqn),
                 bytes_of(std::uint8_t{1})});
}

std::string host_secret_text(const Key& key, SecretUse use, std::string_view host_nqn) {
  Hmac sha256;
  HashValue secret = host_secret(sha256, key, use, host_nqn);
  const Le32 checksum = crc32_gzip_refl(0, secret.octets.data(), secret.size_bytes);
  std::memcpy(&secret.octets.at(secret.size_bytes), &checksum, sizeof(checksum));
  secret.size_bytes += sizeof(checksum);
  // The number names the hash with which a host binds the secret to its NQN. Ours are bound
  // already, but nvme-cli before 2.11 cannot use a TLS key that names none.
  return (use == SecretUse::kTls ? "NVMeTLSkey-1:01:" : "DHHC-1:00:") + to_base64(secret) + ":";
}

}  // namespace farblock::target::nvmf
