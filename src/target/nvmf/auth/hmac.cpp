#include "target/nvmf/auth/hmac.h"

#include <openssl/core_names.h>
#include <openssl/evp.h>
#include <openssl/rand.h>

#include "os/error.h"

namespace farblock::target::nvmf {
namespace {

std::string openssl_name_of(Hash hash) { return fmt::format("SHA{}", 8 * size_bytes_of(hash)); }

}  // namespace

HashValue::~HashValue() { OPENSSL_cleanse(octets.data(), octets.size()); }

HashValue hash_of(Hash hash, Bytes message) {
  HashValue value;
  const bool made = EVP_Q_digest(nullptr, openssl_name_of(hash).c_str(), nullptr, message.data(),
                                 message.size(), value.octets.data(), &value.size_bytes) == 1;
  FARBLOCK_ASSERT(made);
  return value;
}

HashValue random_value(Hash hash) {
  HashValue value;
  value.size_bytes = size_bytes_of(hash);
  const bool made = RAND_bytes(value.octets.data(), static_cast<int>(value.size_bytes)) == 1;
  FARBLOCK_ASSERT(made);
  return value;
}

Hmac::Hmac(Hash hash) : context_(nullptr, EVP_MAC_CTX_free) {
  EVP_MAC* algorithm = EVP_MAC_fetch(nullptr, OSSL_MAC_NAME_HMAC, nullptr);
  if (algorithm != nullptr) context_.reset(EVP_MAC_CTX_new(algorithm));
  EVP_MAC_free(algorithm);
  std::string name = openssl_name_of(hash);
  const std::array settings{OSSL_PARAM_construct_utf8_string(OSSL_MAC_PARAM_DIGEST, name.data(), 0),
                            OSSL_PARAM_construct_end()};
  const bool made = context_ && EVP_MAC_CTX_set_params(context_.get(), settings.data()) == 1;
  FARBLOCK_ASSERT(made);
}

HashValue Hmac::operator()(Bytes key, std::initializer_list<Bytes> parts) {
  HashValue value;
  bool made = EVP_MAC_init(context_.get(), octets_of(key), key.size(), nullptr) == 1;
  for (const Bytes part : parts) {
    made = made && EVP_MAC_update(context_.get(), octets_of(part), part.size()) == 1;
  }
  made = made && EVP_MAC_final(context_.get(), value.octets.data(), &value.size_bytes,
                               value.octets.size()) == 1;
  FARBLOCK_ASSERT(made);
  return value;
}

std::string to_base64(Bytes bytes) {
  std::string text((bytes.size() + 2) / 3 * 4, '\0');
  EVP_EncodeBlock(reinterpret_cast<unsigned char*>(text.data()), octets_of(bytes),
                  static_cast<int>(bytes.size()));
  return text;
}

}  // namespace farblock::target::nvmf
