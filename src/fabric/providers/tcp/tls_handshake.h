// The TLS handshake: it sets up OpenSSL, finds the key, and explains a failure.
#pragma once

#include <openssl/ssl.h>

#include "fabric/auth/psk_authenticator.h"
#include "fabric/providers/tcp/tls_bio.h"

namespace farblock::fabric::tcp {

using SslPtr = std::unique_ptr<SSL, decltype(&SSL_free)>;

class TlsHandshake {
 public:
  /// Borrows its arguments. It creates `ssl`: at a listener, only once the client has sent TLS.
  TlsHandshake(TlsBio& bio, SslPtr& ssl, PskAuthenticator& authenticator)
      : bio_(bio), ssl_(ssl), authenticator_(authenticator) {}

  /// Does not block. Returns true when it has finished and has marked the peer as authenticated.
  Result<bool> advance();

 private:
  static int offer_key(SSL* ssl, const EVP_MD* hash, const unsigned char** identity,
                       std::size_t* identity_bytes, SSL_SESSION** session);
  static int find_key(SSL* ssl, const unsigned char* identity, std::size_t identity_bytes,
                      SSL_SESSION** session);
  Result<> start();
  Result<bool> check_first_bytes();
  [[nodiscard]] Error handshake_error() const;

  TlsBio& bio_;
  SslPtr& ssl_;
  PskAuthenticator& authenticator_;
  bool speaks_tls_ = false;  // The peer's first bytes look like TLS.
  std::size_t handshake_bytes_ = 0;
  unsigned identities_tried_ = 0;
  std::string identity_;  // Only a client has one.
  std::optional<Key> key_;
};

}  // namespace farblock::fabric::tcp
