// The byte stream under a tcp link. Nothing else reads or writes the socket, so this is where TLS
// would go.
#pragma once

#include <sys/uio.h>

#include <optional>
#include <span>

#include "os/socket.h"

namespace farblock::fabric::tcp {

/// With neither bytes nor an error, the call would have blocked.
struct Moved {
  std::size_t size_bytes = 0;
  int error = 0;  ///< An errno value. The end of the stream is EPIPE.
};

/// No call blocks.
class Stream {
 public:
  /// Starts to connect. fd() becomes writable when that has ended, and error() then says how.
  static Result<Stream> connect(const os::IpAddress& peer,
                                const std::optional<os::IpAddress>& source);
  /// Of a connection that a listener accepted.
  static Result<Stream> adopt(os::Fd socket);

  [[nodiscard]] int fd() const { return socket_.get(); }
  [[nodiscard]] const os::IpAddress& peer() const { return peer_; }
  [[nodiscard]] int error() const;

  Moved send(std::span<iovec> pieces);
  Moved receive(std::span<iovec> pieces);
  void close() { socket_.reset(); }

 private:
  Stream(os::Fd socket, const os::IpAddress& peer);

  os::Fd socket_;
  os::IpAddress peer_;
};

/// Why a connection to `peer` could not be made, from an errno value.
Error connect_error(int number, const os::IpAddress& peer);

struct ListeningSocket {
  os::Fd socket;
  os::IpAddress address;  ///< With the port that was chosen.
};

Result<ListeningSocket> listen_on(const os::IpAddress& address);

}  // namespace farblock::fabric::tcp
