// TLS 1.3's records, over a Stream's socket.
#pragma once

#include <openssl/ssl.h>

#include "net/stream.h"
#include "net/tls/tls_bio.h"

namespace farblock::net {

using SslPtr = std::unique_ptr<SSL, decltype(&SSL_free)>;

/// One protocol's way to set up OpenSSL and to authenticate the peer.
class TlsHandshake {
 public:
  virtual ~TlsHandshake() = default;

  /// Moves bytes with `bio`, and creates `ssl` on a BIO of it. Every call has the same arguments.
  /// Does not block. Returns true once the peer is authenticated.
  virtual Result<bool> advance(TlsBio& bio, SslPtr& ssl) = 0;
  /// Whether the peer can follow when we replace the key of our records.
  [[nodiscard]] virtual bool allows_key_updates() const { return true; }
};

/// The public calls behave as those of Stream. Thread: its connection's.
class Tls {
 public:
  /// Borrows the socket and the pool.
  Tls(int socket, std::unique_ptr<TlsHandshake> handshake, ScratchPool& scratch_pool)
      : scratch_pool_(scratch_pool),
        bio_{socket, {ScratchPool::Buffer(scratch_pool)}, {ScratchPool::Buffer(scratch_pool)}},
        handshake_(std::move(handshake)) {}

  Result<bool> handshake() { return handshake_->advance(bio_, ssl_); }
  IoResult send(std::span<iovec> iovecs);
  IoResult receive(std::span<iovec> iovecs);
  [[nodiscard]] bool holds_output() const { return !bio_.out.empty(); }
  [[nodiscard]] bool holds_input() const;

 private:
  bool encrypt(Bytes record);

  ScratchPool& scratch_pool_;
  TlsBio bio_;
  std::unique_ptr<TlsHandshake> handshake_;
  SslPtr ssl_{nullptr, SSL_free};
  std::uint32_t records_under_key_ = 0;
};

}  // namespace farblock::net
