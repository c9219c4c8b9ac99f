// Socket addresses, name lookup, and Unix sockets that carry descriptors.
#pragma once

#include <sys/socket.h>
#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "farblock/result.h"
#include "os/bytes.h"
#include "os/fd.h"
#include "os/working_folder.h"

namespace farblock::os {

struct IpAddress {
  sockaddr_storage storage{};

  static IpAddress from(const sockaddr* address);
  [[nodiscard]] const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }
  [[nodiscard]] socklen_t size() const;
  [[nodiscard]] int family() const { return storage.ss_family; }
  [[nodiscard]] std::uint16_t port() const;
  [[nodiscard]] std::string host() const;
  /// "192.0.2.1:7420" or "[::1]:7420".
  [[nodiscard]] std::string to_string() const;
  [[nodiscard]] bool is_wildcard() const;
  [[nodiscard]] bool is_loopback() const;
};

/// Never blocks. Errors: kNotFound unless `host` is numeric.
Result<IpAddress> parse_ip(const std::string& host, std::uint16_t port);

/// May block on the name service. At least one address, best first.
Result<std::vector<IpAddress>> resolve(const std::string& host, std::uint16_t port);

/// Whether only this machine can reach a listener on `host`: every address that it stands for is a
/// loopback address. May block, and fails, as resolve() does.
Result<bool> is_loopback_only(const std::string& host);

// Every socket below is non-blocking and closes on exec. `type` is SOCK_STREAM or SOCK_SEQPACKET.
// A path may be longer than sockaddr_un holds. One that starts with '@' is abstract.

/// Who may connect to a socket file: whoever its mode lets write.
struct SocketAccess {
  std::uint32_t mode = 0600;
  std::string group;  ///< A name or a number. If empty, the default group of a new file.

  bool operator==(const SocketAccess&) const = default;
};

/// Errors: kInvalidArgument for a mode above 0777; kNotFound for an unknown group. May block.
Result<> check(const SocketAccess& access);

/// A listening socket. The destructor removes its file.
class UnixListener {
 public:
  /// Reuses a socket file that a dead process left. The file never allows more than `access`.
  /// Errors: kBusy if a process listens; those of check(); kAccessDenied for a group we are not in.
  static Result<UnixListener> open(const std::string& path, int type,
                                   const SocketAccess& access = {});
  UnixListener(UnixListener&&) noexcept = default;
  UnixListener& operator=(UnixListener&&) = delete;
  ~UnixListener();

  [[nodiscard]] int fd() const { return fd_.get(); }

 private:
  UnixListener(Fd fd, std::string path, ino_t inode)
      : fd_(std::move(fd)), path_(std::move(path)), inode_(inode) {}

  Fd fd_;
  std::string path_;
  ino_t inode_;
  WorkingFolder folder_;
};

/// Accepts on a listening socket of any family. Returns an empty Fd if nobody waits. If descriptors
/// have run out it drops the connection, so that the listener does not stay readable for ever.
Result<Fd> accept_connection(int listener);

/// Errors: kRefused if nothing listens there; kBusy if the listener's backlog is full.
Result<Fd> connect_unix(const std::string& path, int type);

/// The peer of a Unix socket. Its pid is 0 if it is in another namespace; its uid is -1 on failure.
inline ucred peer_credentials(int socket) {
  ucred peer{.pid = 0, .uid = static_cast<uid_t>(-1)};
  socklen_t size = sizeof(peer);
  getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size);
  return peer;
}

/// The same peer, as the log names it.
inline std::string peer_process_name(int socket) {
  const pid_t pid = peer_credentials(socket).pid;
  return pid == 0 ? "a process in another namespace" : "process " + std::to_string(pid);
}

/// Returns the bytes sent, and raises no SIGPIPE. Errors: kQueueFull if the buffer is full.
Result<std::size_t> send_with_fds(int socket, Bytes bytes, std::span<const int> fds = {});

/// Returns the bytes received, or 0 if none has arrived. Appends up to 32 descriptors to `fds`.
/// Errors: kDisconnected at the end of the stream.
Result<std::size_t> receive_with_fds(int socket, std::span<std::byte> bytes, std::vector<Fd>& fds);

/// The user who made the socket at `peer` that is connected to `own`. Nothing if no process has
/// such a socket in our network namespace, if our user namespace does not know the user, or if the
/// kernel does not tell.
std::optional<uid_t> tcp_peer_user(const IpAddress& own, const IpAddress& peer);

bool is_own_user_or_root(std::optional<uid_t> user);

}  // namespace farblock::os
