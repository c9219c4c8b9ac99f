// TLS 1.3 with a pre-shared key and a fresh key exchange, over a Stream's socket.
#pragma once

#include <array>
#include <memory>
#include <optional>

#include "fabric/auth/psk_authenticator.h"
#include "fabric/providers/tcp/buffers.h"
#include "fabric/providers/tcp/stream.h"

struct bio_st;
struct ssl_st;

namespace farblock::fabric::tcp {

/// OpenSSL never sees the socket. It reads and writes borrowed buffers, so that one system call
/// moves many records. No call blocks.
class Tls {
 public:
  /// `authenticator` is passed when the handshake has ended. A listener's end costs next to nothing
  /// until the client has spoken.
  Tls(int socket, PskAuthenticator& authenticator, Buffers& buffers);
  Tls(const Tls&) = delete;
  ~Tls();

  /// Goes as far as the socket allows; whether the handshake has ended.
  Result<bool> shake_hands();

  // As Stream's.
  Moved send(std::span<iovec> pieces);
  Moved receive(std::span<iovec> pieces);
  [[nodiscard]] bool holds_output() const { return !out_.empty(); }
  [[nodiscard]] bool holds_input() const;

 private:
  friend struct TlsCallbacks;

  /// Ciphertext, in a buffer that is held only while there is some.
  struct Queue {
    explicit Queue(Buffers& buffers) : memory(buffers) {}
    [[nodiscard]] bool empty() const { return begin == end; }
    [[nodiscard]] std::size_t room() const { return Buffers::kBytes - end; }
    [[nodiscard]] std::span<std::byte> bytes() const {
      return {memory.data() + begin, end - begin};
    }
    void drop(std::size_t size_bytes);

    Buffers::Loan memory;
    std::size_t begin = 0;
    std::size_t end = 0;
  };

  struct FreeSsl {
    void operator()(ssl_st* ssl) const;
  };

  // In tls.cpp: records.
  static bio_st* make_bio(Tls& tls);
  /// Appends what the socket has, up to `most_bytes`; how much that was.
  std::size_t fetch(std::size_t most_bytes);
  /// Whether all has gone to the socket.
  bool flush();
  bool seal(Bytes record);

  // In tls_handshake.cpp.
  Result<> start();
  Result<bool> check_opening();
  [[nodiscard]] Error handshake_error() const;

  int socket_;
  PskAuthenticator& authenticator_;
  Buffers& buffers_;
  Queue in_;
  Queue out_;
  std::unique_ptr<ssl_st, FreeSsl> ssl_;
  int receive_error_ = 0;  // Both are errno values, and final.
  int send_error_ = 0;
  bool starved_ = false;  // OpenSSL has asked for more than in_ held.
  std::uint32_t records_under_key_ = 0;

  // Of the handshake.
  bool opened_ = false;  // The peer's first bytes look like TLS.
  std::size_t handshake_bytes_ = 0;
  unsigned identities_tried_ = 0;
  std::string identity_;  // A client's.
  std::optional<Key> chosen_;
};

}  // namespace farblock::fabric::tcp
