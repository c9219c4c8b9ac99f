// TLS 1.3 with a pre-shared key and a fresh key exchange, over a Stream's socket.
#pragma once

#include "fabric/providers/tcp/stream.h"
#include "fabric/providers/tcp/tls_handshake.h"

namespace farblock::fabric::tcp {

/// The public calls behave as those of Stream. Thread: its link's.
class Tls {
 public:
  /// Borrows all three arguments.
  Tls(int socket, PskAuthenticator& authenticator, ScratchPool& scratch_pool)
      : scratch_pool_(scratch_pool),
        bio_{socket, {ScratchPool::Buffer(scratch_pool)}, {ScratchPool::Buffer(scratch_pool)}},
        handshake_(bio_, ssl_, authenticator) {}

  Result<bool> handshake() { return handshake_.advance(); }
  IoResult send(std::span<iovec> iovecs);
  IoResult receive(std::span<iovec> iovecs);
  [[nodiscard]] bool holds_output() const { return !bio_.out.empty(); }
  [[nodiscard]] bool holds_input() const;

 private:
  bool encrypt(Bytes record);

  ScratchPool& scratch_pool_;
  TlsBio bio_;
  SslPtr ssl_{nullptr, SSL_free};
  TlsHandshake handshake_;
  std::uint32_t records_under_key_ = 0;
};

}  // namespace farblock::fabric::tcp
