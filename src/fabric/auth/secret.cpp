#include "fabric/auth/secret.h"

#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>
#include <openssl/kdf.h>
#include <openssl/rand.h>

#include "os/error.h"

namespace farblock {
namespace detail {
namespace {

const unsigned char* octets(Bytes bytes) {
  return reinterpret_cast<const unsigned char*>(bytes.data());
}

unsigned char* octets(Digest& digest) { return reinterpret_cast<unsigned char*>(digest.data()); }

// OpenSSL fails these calls only when it has no memory, or no SHA-256. No input can cause that,
// and going on without the result would be unsafe.
void derive(Bytes secret, std::string_view purpose, Secret& out) {
  const std::unique_ptr<EVP_PKEY_CTX, decltype(&EVP_PKEY_CTX_free)> hkdf(
      EVP_PKEY_CTX_new_id(EVP_PKEY_HKDF, nullptr), EVP_PKEY_CTX_free);
  std::size_t size_bytes = out.bytes.size();
  const bool derived = hkdf && EVP_PKEY_derive_init(hkdf.get()) == 1 &&
                       EVP_PKEY_CTX_set_hkdf_md(hkdf.get(), EVP_sha256()) == 1 &&
                       EVP_PKEY_CTX_set1_hkdf_key(hkdf.get(), octets(secret),
                                                  static_cast<int>(secret.size())) == 1 &&
                       EVP_PKEY_CTX_add1_hkdf_info(hkdf.get(), octets(bytes_of_text(purpose)),
                                                   static_cast<int>(purpose.size())) == 1 &&
                       EVP_PKEY_derive(hkdf.get(), octets(out.bytes), &size_bytes) == 1;
  FARBLOCK_ASSERT(derived);
}

}  // namespace

Secret::~Secret() { OPENSSL_cleanse(bytes.data(), bytes.size()); }

Digest keyed_digest(const Secret& key, Bytes message) {
  Digest digest{};
  const bool made = HMAC(EVP_sha256(), key.bytes.data(), key.bytes.size(), octets(message),
                         message.size(), octets(digest), nullptr) != nullptr;
  FARBLOCK_ASSERT(made);
  return digest;
}

bool same_bytes(Bytes one, Bytes other) {
  return one.size() == other.size() && CRYPTO_memcmp(one.data(), other.data(), one.size()) == 0;
}

Digest random_digest() {
  Digest digest{};
  const bool made = RAND_bytes(octets(digest), digest.size()) == 1;
  FARBLOCK_ASSERT(made);
  return digest;
}

}  // namespace detail

Key Key::from_secret(std::span<const std::byte, kKeyBytes> secret) {
  auto state = std::make_shared<detail::KeyState>();
  detail::derive(secret, "farblock 1 proof", state->proof);
  detail::derive(secret, "farblock 1 tls identity", state->identity);
  detail::derive(secret, "farblock 1 tls psk", state->tls);
  detail::derive(secret, "farblock 1 nvme", state->nvme);
  return Key(std::move(state));
}

bool Key::operator==(const Key& other) const {
  return detail::same_bytes(state_->proof.bytes, other.state_->proof.bytes);
}

KeyRing::KeyRing() : state_(std::make_shared<detail::KeyRingState>()) {}

// NOLINTNEXTLINE(readability-make-member-function-const): it changes the set that copies share.
Result<> KeyRing::replace(const std::vector<NamedKey>& keys) {
  if (keys.size() > kMaxKeys) {
    return fail(Errc::kInvalidArgument, "{} keys are too many; give at most {}", keys.size(),
                kMaxKeys);
  }
  for (auto key = keys.begin(); key != keys.end(); ++key) {
    if (key->name.empty()) return fail(Errc::kInvalidArgument, "a key needs a name");
    for (auto earlier = keys.begin(); earlier != key; ++earlier) {
      if (earlier->key == key->key && earlier->name != key->name) {
        return fail(Errc::kInvalidArgument,
                    "keys '{}' and '{}' are the same secret; make one for each with `farblock "
                    "keygen`",
                    printable(earlier->name), printable(key->name));
      }
    }
  }
  detail::KeySet next = std::make_shared<const std::vector<NamedKey>>(keys);
  const std::lock_guard lock(state_->mutex);
  state_->keys.swap(next);
  return {};
}

std::optional<std::string> KeyRing::name_of(const Key& key) const {
  if (const detail::KeySet keys = detail::KeyInternals::present(*this)) {
    for (const NamedKey& named : *keys) {
      if (named.key == key) return named.name;
    }
  }
  return std::nullopt;
}

}  // namespace farblock
