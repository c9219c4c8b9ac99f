// The TLS handshake: it sets up OpenSSL, finds the key, and explains a failure.
#pragma once

#include "fabric/auth/psk_authenticator.h"
#include "net/tls/tls.h"

namespace farblock::fabric::tcp {

class TlsHandshake final : public net::TlsHandshake {
 public:
  /// Borrows the authenticator, and marks the peer as authenticated there.
  explicit TlsHandshake(PskAuthenticator& authenticator) : authenticator_(authenticator) {}

  /// At a listener, it creates `ssl` only once the client has sent TLS.
  Result<bool> advance(net::TlsBio& bio, net::SslPtr& ssl) override;

 private:
  static int offer_key(SSL* ssl, const EVP_MD* hash, const unsigned char** identity,
                       std::size_t* identity_bytes, SSL_SESSION** session);
  static int find_key(SSL* ssl, const unsigned char* identity, std::size_t identity_bytes,
                      SSL_SESSION** session);
  Result<> start(net::TlsBio& buffers, net::SslPtr& created);
  Result<bool> check_first_bytes(net::TlsBio& bio);
  [[nodiscard]] Error handshake_error() const;

  PskAuthenticator& authenticator_;
  bool speaks_tls_ = false;  // The peer's first bytes look like TLS.
  std::size_t handshake_bytes_ = 0;
  unsigned identities_tried_ = 0;
  std::string identity_;  // Only a client has one.
  std::optional<Key> key_;
};

}  // namespace farblock::fabric::tcp
