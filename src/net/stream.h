// The byte stream under a TCP connection. Nothing else reads or writes the socket.
#pragma once

#include <sys/uio.h>

#include <chrono>
#include <memory>
#include <optional>
#include <span>

#include "os/socket/socket.h"

namespace farblock::net {

/// With neither bytes nor an error, the call would have blocked.
struct IoResult {
  std::size_t size_bytes = 0;
  int error = 0;  ///< An errno value. The end of the stream is EPIPE.
};

/// Converts the `result` of the latest system call, and errno.
IoResult io_result_of(ssize_t result);
/// With `more`, the kernel waits for the next call before it sends a packet that is not full.
IoResult send_plain(int socket, std::span<iovec> iovecs, bool more = false);
IoResult receive_plain(int socket, std::span<iovec> iovecs);

/// Whether an iovec lies in a damaged mapping, so that its bytes must not be sent.
bool has_damage(std::span<const iovec> iovecs);

class Tls;

/// Thread: its connection's. No call blocks.
class Stream {
 public:
  Stream(Stream&&) noexcept;
  ~Stream();

  /// Starts to connect. fd() becomes writable when that has ended, and error() then says how.
  static Result<Stream> connect(const os::IpAddress& peer,
                                const std::optional<os::IpAddress>& source);
  /// Takes over a connection that a listener has accepted.
  static Result<Stream> adopt(os::Fd socket);

  [[nodiscard]] int fd() const { return socket_.get(); }
  [[nodiscard]] const os::IpAddress& peer() const { return peer_; }
  [[nodiscard]] int error() const;
  /// Whether the peer is a process of this machine that runs as our user or as root.
  [[nodiscard]] bool peer_is_own_user_or_root() const;

  /// Has the kernel probe an idle peer, and end the stream if the peer has acknowledged nothing, or
  /// has had no room for our bytes, for about this long.
  void fail_after_silence(std::chrono::milliseconds timeout) const;

  /// Sends all bytes through `tls`. Call handshake() until it returns true, before any I/O.
  void secure(std::unique_ptr<Tls> tls);
  [[nodiscard]] bool is_secure() const { return tls_ != nullptr; }
  Result<bool> handshake();

  /// No iovec may be empty. With no iovecs, it only sends the output that it holds.
  IoResult send(std::span<iovec> iovecs);
  IoResult receive(std::span<iovec> iovecs);
  /// Whether it has taken bytes that the socket has not: send() again when fd() is writable.
  [[nodiscard]] bool holds_output() const { return tls_ && tls_holds_output(); }
  /// Whether receive() has more to give, though fd() may not be readable.
  [[nodiscard]] bool holds_input() const { return tls_ && tls_holds_input(); }
  void close();

 private:
  Stream(os::Fd socket, const os::IpAddress& peer);
  [[nodiscard]] bool tls_holds_output() const;
  [[nodiscard]] bool tls_holds_input() const;

  os::Fd socket_;
  os::IpAddress peer_;
  std::unique_ptr<Tls> tls_;
};

/// Explains, from an errno value, why a connection to `peer` could not be made.
Error connect_error(int number, const os::IpAddress& peer);

/// Explains, from IoResult::error, why a stream has ended.
Error stream_error(int number);

struct ListeningSocket {
  os::Fd socket;
  os::IpAddress address;  ///< With the port that was chosen.
};

Result<ListeningSocket> listen_on(const os::IpAddress& address);

}  // namespace farblock::net
