// The TLS handshake: it sets up OpenSSL, finds the key, and explains a failure.
#pragma once

#include "fabric/auth/psk_authenticator.h"
#include "net/tls/psk_handshake.h"

namespace farblock::fabric::tcp {

class TlsHandshake final : public net::PskHandshake {
 public:
  /// Borrows the authenticator, and marks the peer as authenticated there.
  explicit TlsHandshake(PskAuthenticator& authenticator) : authenticator_(authenticator) {}

 private:
  static int offer_key(SSL* ssl, const EVP_MD* hash, const unsigned char** identity,
                       std::size_t* identity_bytes, SSL_SESSION** session);
  static int find_key(SSL* ssl, const unsigned char* identity, std::size_t identity_bytes,
                      SSL_SESSION** session);
  [[nodiscard]] bool speaks_first() const override { return authenticator_.is_client(); }
  SSL_CTX* context() override;
  void set_up(SSL* ssl) override;
  Result<bool> check_first_bytes(net::TlsBio& bio) override;
  bool accept_peer(SSL* ssl) override;
  [[nodiscard]] std::optional<Error> explain_failure() const override;

  PskAuthenticator& authenticator_;
  unsigned identities_tried_ = 0;
  std::string identity_;  // Only a client has one.
  std::optional<Key> key_;
};

}  // namespace farblock::fabric::tcp
