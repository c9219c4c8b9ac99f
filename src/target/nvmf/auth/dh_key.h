// The controller's half of the Diffie-Hellman exchange in DH-HMAC-CHAP.
#pragma once

#include <optional>
#include <vector>

#include "target/nvmf/auth/hmac.h"

namespace farblock::target::nvmf {

/// A new random key, for one exchange. It is wiped when it is destroyed.
class DhKey {
 public:
  /// `group` must not be kNull.
  explicit DhKey(nvme::auth::Group group);

  [[nodiscard]] std::vector<std::byte> public_value() const;
  /// The hash of the shared secret. Returns nothing if `peer` is no valid public value.
  [[nodiscard]] std::optional<HashValue> session_key(Bytes peer, Hash hash) const;

 private:
  using Number = std::unique_ptr<BIGNUM, void (*)(BIGNUM*)>;

  static Number own(BIGNUM* number);
  [[nodiscard]] std::vector<std::byte> power_of(const Number& base) const;

  Number prime_;
  Number exponent_;
};

}  // namespace farblock::target::nvmf
