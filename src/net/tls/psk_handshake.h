// What every TLS 1.3 handshake with a pre-shared key has in common: a fresh key exchange, no
// certificates, tickets or early data, and a bound on what a stranger can send.
#pragma once

#include <optional>

#include "net/tls/tls.h"

namespace farblock::net {

class PskHandshake : public TlsHandshake {
 public:
  Result<bool> advance(TlsBio& bio, SslPtr& ssl) final;

 protected:
  /// `ciphers` must all use SHA-256. This and new_session() return null on failure.
  static SSL_CTX* new_context(const char* ciphers);
  /// For OpenSSL's callbacks that ask for a pre-shared key.
  static SSL_SESSION* new_session(SSL* ssl, Bytes psk);
  /// Returns whether `bytes` holds the headers of a first message. Fails if that is too long.
  static Result<bool> check_first_message(Bytes bytes);

  /// A client does. A server creates no SSL object until the peer has sent TLS.
  [[nodiscard]] virtual bool speaks_first() const { return false; }
  /// One from new_context(), which lives as long as the process.
  virtual SSL_CTX* context() = 0;
  /// Sets the side and the callbacks.
  virtual void set_up(SSL* ssl) = 0;
  /// Returns whether `bio.in`, which is not empty, holds enough to tell that the peer speaks TLS.
  /// OpenSSL gets no byte before that.
  virtual Result<bool> check_first_bytes(TlsBio& bio) = 0;
  /// The handshake has ended with a pre-shared key. Returns false to fail it all the same.
  virtual bool accept_peer(SSL* ssl) = 0;
  /// May look at OpenSSL's error queue. Returns nothing if it knows no better than that.
  [[nodiscard]] virtual std::optional<Error> explain_failure() const = 0;

 private:
  Result<> start(TlsBio& buffers, SslPtr& ssl);

  bool speaks_tls_ = false;
  std::size_t received_bytes_ = 0;
};

}  // namespace farblock::net
