// The byte stream under a tcp link. Nothing else reads or writes the socket.
#pragma once

#include <sys/uio.h>

#include <memory>
#include <optional>
#include <span>

#include "os/socket/socket.h"

namespace farblock::fabric::tcp {

/// With neither bytes nor an error, the call would have blocked.
struct Moved {
  std::size_t size_bytes = 0;
  int error = 0;  ///< An errno value. The end of the stream is EPIPE.
};

/// Of a system call that has just given `result`.
Moved moved_by(ssize_t result);
/// With `more`, the kernel waits for the next call before it sends a packet that is not full.
Moved send_plain(int socket, std::span<iovec> pieces, bool more = false);
Moved receive_plain(int socket, std::span<iovec> pieces);

/// Whether a piece lies in a damaged mapping, so that its bytes must not be sent.
bool has_damage(std::span<const iovec> pieces);

class Tls;

/// No call blocks.
class Stream {
 public:
  Stream(Stream&&) noexcept;
  ~Stream();

  /// Starts to connect. fd() becomes writable when that has ended, and error() then says how.
  static Result<Stream> connect(const os::IpAddress& peer,
                                const std::optional<os::IpAddress>& source);
  /// Of a connection that a listener accepted.
  static Result<Stream> adopt(os::Fd socket);

  [[nodiscard]] int fd() const { return socket_.get(); }
  [[nodiscard]] const os::IpAddress& peer() const { return peer_; }
  [[nodiscard]] std::optional<os::IpAddress> local() const;
  [[nodiscard]] int error() const;
  /// Whether the peer is a process of this machine that runs as our user or as root.
  [[nodiscard]] bool peer_is_own_user_or_root() const;

  /// All bytes go through `tls`, once shake_hands() has said true.
  void secure(std::unique_ptr<Tls> tls);
  [[nodiscard]] bool is_secure() const { return tls_ != nullptr; }
  Result<bool> shake_hands();

  /// No piece is empty. With none, it only sends what it holds.
  Moved send(std::span<iovec> pieces);
  Moved receive(std::span<iovec> pieces);
  /// Whether it has taken bytes that the socket has not: send() again when fd() is writable.
  [[nodiscard]] bool holds_output() const;
  /// Whether receive() has more to give, though fd() may not be readable.
  [[nodiscard]] bool holds_input() const;
  void close();

 private:
  Stream(os::Fd socket, const os::IpAddress& peer);

  os::Fd socket_;
  os::IpAddress peer_;
  std::unique_ptr<Tls> tls_;
};

/// Why a connection to `peer` could not be made, from an errno value.
Error connect_error(int number, const os::IpAddress& peer);

/// Why a stream has ended, from Moved::error.
Error stream_error(int number);

struct ListeningSocket {
  os::Fd socket;
  os::IpAddress address;  ///< With the port that was chosen.
};

Result<ListeningSocket> listen_on(const os::IpAddress& address);

}  // namespace farblock::fabric::tcp
