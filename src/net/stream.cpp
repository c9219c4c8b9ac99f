#include "net/stream.h"

#include <netinet/tcp.h>

#include <algorithm>

#include "net/host.h"
#include "net/tls/tls.h"
#include "os/error.h"
#include "os/memory/bus_guard.h"

namespace farblock::net {
namespace {

os::Fd open_socket(const os::IpAddress& address) {
  return os::Fd(socket(address.family(), SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
}

void set_option(const os::Fd& socket, int level, int name, int value) {
  setsockopt(socket.get(), level, name, &value, sizeof(value));
}

Result<> bind_source(const os::Fd& socket, const os::IpAddress& source, const os::IpAddress& peer) {
  if (source.family() != peer.family()) {
    return fail(Errc::kInvalidArgument,
                "cannot reach {} from {}; give a source address of the same IP version",
                peer.host(), source.host());
  }
  // Leaves the port to connect(), which can use one port for many peers.
  set_option(socket, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, 1);
  // A chosen port can be used again while an earlier connection from it is in TIME_WAIT.
  if (source.port() != 0) set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
  if (bind(socket.get(), source.get(), source.size()) == 0) return {};
  if (errno != EADDRNOTAVAIL) return fail_errno("cannot connect from {}", source.to_string());
  return fail(Errc::kNotFound, "cannot connect from {}: it is not an address of this machine",
              source.host());
}

Failure listen_failure(const os::IpAddress& address) {
  const Error cause = errno_error(errno);
  const char* remedy = "";
  if (cause.code == Errc::kBusy) remedy = "; stop what listens there, or choose another port";
  if (cause.code == Errc::kNotFound) remedy = "; give an address of this machine";
  if (cause.code == Errc::kAccessDenied) remedy = "; choose a port above 1023";
  return fail(cause.code, "cannot listen on {}: {}{}", address.to_string(), cause.message, remedy);
}

}  // namespace

Stream::Stream(os::Fd socket, const os::IpAddress& peer) : socket_(std::move(socket)), peer_(peer) {
  set_option(socket_, IPPROTO_TCP, TCP_NODELAY, 1);
  // Within one host nothing congests, and an algorithm that paces, such as BBR, only adds timers.
  if (const auto own = local_address_of(fd()); own && own->host() == peer_.host()) {
    constexpr std::string_view kUnpaced = "reno";
    setsockopt(fd(), IPPROTO_TCP, TCP_CONGESTION, kUnpaced.data(), kUnpaced.size());
  }
}

Stream::Stream(Stream&&) noexcept = default;
Stream::~Stream() = default;

Result<Stream> Stream::connect(const os::IpAddress& peer,
                               const std::optional<os::IpAddress>& source) {
  os::Fd socket = open_socket(peer);
  if (!socket) return fail_errno("cannot create a socket");
  if (source) FARBLOCK_TRY(bind_source(socket, *source, peer));
  if (::connect(socket.get(), peer.get(), peer.size()) != 0 && errno != EINPROGRESS) {
    return fail(connect_error(errno, peer));
  }
  return Stream(std::move(socket), peer);
}

Result<Stream> Stream::adopt(os::Fd socket) {
  os::IpAddress peer;
  socklen_t size = sizeof(peer.storage);
  if (getpeername(socket.get(), reinterpret_cast<sockaddr*>(&peer.storage), &size) != 0) {
    return fail_errno("cannot take over a connection");
  }
  return Stream(std::move(socket), peer);
}

int Stream::error() const {
  int number = 0;
  socklen_t size = sizeof(number);
  return getsockopt(fd(), SOL_SOCKET, SO_ERROR, &number, &size) == 0 ? number : errno;
}

bool Stream::peer_is_own_user_or_root() const {
  const std::optional<os::IpAddress> own = local_address_of(fd());
  return own && (peer_.is_loopback() || own->host() == peer_.host()) &&
         os::is_own_user_or_root(os::tcp_peer_user(*own, peer_));
}

void Stream::fail_after_silence(std::chrono::milliseconds timeout) const {
  constexpr std::int64_t kLongestMs = 3'600'000;
  const int timeout_ms = static_cast<int>(std::min<std::int64_t>(timeout.count(), kLongestMs));
  set_option(socket_, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(socket_, IPPROTO_TCP, TCP_KEEPIDLE, std::max(timeout_ms / 3000, 1));
  set_option(socket_, IPPROTO_TCP, TCP_KEEPINTVL, std::max(timeout_ms / 6000, 1));
  set_option(socket_, IPPROTO_TCP, TCP_USER_TIMEOUT, timeout_ms);
}

void Stream::secure(std::unique_ptr<Tls> tls) { tls_ = std::move(tls); }
Result<bool> Stream::handshake() { return tls_->handshake(); }
bool Stream::tls_holds_output() const { return tls_->holds_output(); }
bool Stream::tls_holds_input() const { return tls_->holds_input(); }

IoResult Stream::send(std::span<iovec> iovecs) {
  return tls_ ? tls_->send(iovecs) : send_plain(fd(), iovecs);
}

IoResult Stream::receive(std::span<iovec> iovecs) {
  return tls_ ? tls_->receive(iovecs) : receive_plain(fd(), iovecs);
}

void Stream::close() {
  tls_.reset();
  socket_.reset();
}

bool has_damage(std::span<const iovec> iovecs) {
  return os::any_damage() &&
         std::ranges::any_of(iovecs, [](const iovec& iov) { return os::is_damaged(iov.iov_base); });
}

IoResult io_result_of(ssize_t result) {
  if (result > 0) return {.size_bytes = static_cast<std::size_t>(result)};
  if (result == 0) return {.error = EPIPE};
  return {.error = errno == EAGAIN || errno == EINTR ? 0 : errno};
}

// For one iovec the plain calls are cheaper: the kernel has no header and no list to copy in.
IoResult send_plain(int socket, std::span<iovec> iovecs, bool more) {
  const int flags = MSG_NOSIGNAL | (more ? MSG_MORE : 0);
  if (iovecs.size() == 1) {
    return io_result_of(send(socket, iovecs[0].iov_base, iovecs[0].iov_len, flags));
  }
  const msghdr message{.msg_iov = iovecs.data(), .msg_iovlen = iovecs.size()};
  return io_result_of(sendmsg(socket, &message, flags));
}

IoResult receive_plain(int socket, std::span<iovec> iovecs) {
  if (iovecs.size() == 1) {
    return io_result_of(recv(socket, iovecs[0].iov_base, iovecs[0].iov_len, 0));
  }
  msghdr message{.msg_iov = iovecs.data(), .msg_iovlen = iovecs.size()};
  return io_result_of(recvmsg(socket, &message, 0));
}

Error connect_error(int number, const os::IpAddress& peer) {
  if (number == ECONNREFUSED) {
    return make_error(Errc::kRefused,
                      "nothing listens on {}; start the server first, or check the port",
                      peer.to_string());
  }
  const Error cause = errno_error(number);
  return make_error(cause.code, "cannot reach {}: {}", peer.to_string(), cause.message);
}

Error stream_error(int number) {
  if (number == EPIPE || number == ECONNRESET) {
    return {Errc::kDisconnected, "the peer closed the connection"};
  }
  if (number == EFAULT) {
    return {Errc::kDisconnected, "a page of a buffer on this side is missing"};
  }
  if (number == EBADMSG) {
    return {Errc::kDisconnected,
            "a TLS record was damaged or forged on its way; check the network"};
  }
  return make_error(Errc::kDisconnected, "the connection broke: {}", errno_error(number).message);
}

Result<ListeningSocket> listen_on(const os::IpAddress& address) {
  ListeningSocket listening{open_socket(address), address};
  if (!listening.socket) return listen_failure(address);
  set_option(listening.socket, SOL_SOCKET, SO_REUSEADDR, 1);
  if (address.family() == AF_INET6) set_option(listening.socket, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  const int fd = listening.socket.get();
  socklen_t size = address.size();
  if (bind(fd, address.get(), size) != 0 || listen(fd, SOMAXCONN) != 0 ||
      getsockname(fd, reinterpret_cast<sockaddr*>(&listening.address.storage), &size) != 0) {
    return listen_failure(address);
  }
  return listening;
}

}  // namespace farblock::net
