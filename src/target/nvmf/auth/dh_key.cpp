// This uses OpenSSL's numbers and not its keys, whose check of a peer's value takes a power with an
// exponent as long as the prime: up to 32 times the work, which any stranger could ask for.
#include "target/nvmf/auth/dh_key.h"

#include <openssl/bn.h>
#include <openssl/core_names.h>
#include <openssl/evp.h>

#include "os/error.h"

namespace farblock::target::nvmf {
namespace {

// This gives 128 bits of strength, because the primes are safe primes (RFC 7919, 5.2).
constexpr int kDhExponentBits = 256;

BIGNUM* new_prime_of(nvme::auth::Group group) {
  constexpr std::array kBits{0, 2048, 3072, 4096, 6144, 8192};
  std::string name = fmt::format("ffdhe{}", kBits.at(static_cast<std::size_t>(group)));
  std::array settings{OSSL_PARAM_construct_utf8_string(OSSL_PKEY_PARAM_GROUP_NAME, name.data(), 0),
                      OSSL_PARAM_construct_end()};
  EVP_PKEY_CTX* context = EVP_PKEY_CTX_new_from_name(nullptr, "DH", nullptr);
  EVP_PKEY* parameters = nullptr;
  BIGNUM* prime = nullptr;
  if (context != nullptr && EVP_PKEY_fromdata_init(context) == 1 &&
      EVP_PKEY_fromdata(context, &parameters, EVP_PKEY_KEY_PARAMETERS, settings.data()) == 1) {
    EVP_PKEY_get_bn_param(parameters, OSSL_PKEY_PARAM_FFC_P, &prime);
  }
  EVP_PKEY_free(parameters);
  EVP_PKEY_CTX_free(context);
  return prime;
}

}  // namespace

// As in hmac.h, no input can make OpenSSL fail here.
DhKey::Number DhKey::own(BIGNUM* number) {
  FARBLOCK_ASSERT(number != nullptr);
  return {number, BN_clear_free};
}

DhKey::DhKey(nvme::auth::Group group) : prime_(own(new_prime_of(group))), exponent_(own(BN_new())) {
  const bool made =
      BN_priv_rand(exponent_.get(), kDhExponentBits, BN_RAND_TOP_ONE, BN_RAND_BOTTOM_ANY) == 1;
  FARBLOCK_ASSERT(made);
}

// Big-endian, and as long as the prime.
std::vector<std::byte> DhKey::power_of(const Number& base) const {
  const std::unique_ptr<BN_CTX, decltype(&BN_CTX_free)> scratch(BN_CTX_secure_new(), BN_CTX_free);
  const Number power = own(BN_new());
  const int size_bytes = BN_num_bytes(prime_.get());
  std::vector<std::byte> bytes(size_bytes);
  const bool made =
      scratch &&
      BN_mod_exp_mont_consttime(power.get(), base.get(), exponent_.get(), prime_.get(),
                                scratch.get(), nullptr) == 1 &&
      BN_bn2binpad(power.get(), reinterpret_cast<unsigned char*>(bytes.data()), size_bytes) > 0;
  FARBLOCK_ASSERT(made);
  return bytes;
}

std::vector<std::byte> DhKey::public_value() const {
  constexpr unsigned char kGenerator = 2;
  return power_of(own(BN_bin2bn(&kGenerator, 1, nullptr)));
}

std::optional<HashValue> DhKey::session_key(Bytes peer, Hash hash) const {
  if (std::ssize(peer) != BN_num_bytes(prime_.get())) return std::nullopt;
  const Number value = own(BN_bin2bn(octets_of(peer), static_cast<int>(peer.size()), nullptr));
  const Number prime_less_one = own(BN_dup(prime_.get()));
  BN_clear_bit(prime_less_one.get(), 0);
  // With a safe prime, only the values outside this range have a small order (RFC 7919, 5.1).
  if (BN_cmp(value.get(), BN_value_one()) <= 0 || BN_cmp(value.get(), prime_less_one.get()) >= 0) {
    return std::nullopt;
  }
  std::vector<std::byte> shared = power_of(value);
  const HashValue key = hash_of(hash, shared);
  OPENSSL_cleanse(shared.data(), shared.size());
  return key;
}

}  // namespace farblock::target::nvmf
