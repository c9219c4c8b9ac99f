// The hashes and HMACs that an NVMe host's secrets and proofs are made of.
//
// OpenSSL fails these calls only when it has no memory, or no SHA-2. No input can cause that, and
// going on without the result would be unsafe, so they end the process then.
#pragma once

#include <openssl/types.h>

#include <array>
#include <initializer_list>
#include <memory>

#include "protocol/nvme/auth_messages.h"

namespace farblock::target::nvmf {

using nvme::auth::Hash;

/// The output of a hash. It is wiped when it is destroyed.
struct HashValue {
  HashValue() = default;
  HashValue(const HashValue&) = default;
  HashValue& operator=(const HashValue&) = default;
  ~HashValue();

  operator Bytes() const { return std::as_bytes(std::span(octets).first(size_bytes)); }

  std::array<unsigned char, 64> octets{};
  std::size_t size_bytes = 0;
};

HashValue hash_of(Hash hash, Bytes message);
/// Random bytes, as many as `hash` puts out.
HashValue random_value(Hash hash);

/// To make one costs more than to use it, so a search through many keys keeps it.
class Hmac {
 public:
  explicit Hmac(Hash hash = Hash::kSha256);

  /// The message is all of `parts`, one after another. `key` must not be empty.
  HashValue operator()(Bytes key, std::initializer_list<Bytes> parts);

 private:
  std::unique_ptr<EVP_MAC_CTX, void (*)(EVP_MAC_CTX*)> context_;
};

inline const unsigned char* octets_of(Bytes bytes) {
  return reinterpret_cast<const unsigned char*>(bytes.data());
}

std::string to_base64(Bytes bytes);

}  // namespace farblock::target::nvmf
