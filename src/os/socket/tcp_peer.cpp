// Looks a socket up through sock_diag(7), or where the kernel lacks that, in /proc/net.
#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <fstream>
#include <sstream>

#include "os/error.h"
#include "os/socket/socket.h"

namespace farblock::os {
namespace {

// One end of a connection. An IPv4 address is in its IPv6 form, ::ffff:A.B.C.D.
struct TcpEnd {
  explicit TcpEnd(const IpAddress& ip) : port(ip.port()) {
    if (ip.family() == AF_INET6) {
      std::memcpy(words.data(), &reinterpret_cast<const sockaddr_in6&>(ip.storage).sin6_addr,
                  sizeof(words));
    } else {
      words = {0, 0, htonl(0xffff),
               reinterpret_cast<const sockaddr_in&>(ip.storage).sin_addr.s_addr};
    }
  }

  [[nodiscard]] bool is_ipv4() const {
    return words[0] == 0 && words[1] == 0 && words[2] == htonl(0xffff);
  }
  [[nodiscard]] std::span<const std::uint32_t> address(bool as_ipv4) const {
    return std::span(words).last(as_ipv4 ? 1 : 4);
  }

  std::array<std::uint32_t, 4> words{};
  std::uint16_t port;
};

struct SocketOwner {
  uid_t user = 0;
  std::uint64_t inode = 0;  // 0 once its process has closed it; the user may then read as root.
};

std::optional<SocketOwner> query_sock_diag(const TcpEnd& local, const TcpEnd& remote) {
  struct {
    nlmsghdr head;
    inet_diag_req_v2 body;
  } query{};
  query.head = {
      .nlmsg_len = sizeof(query), .nlmsg_type = SOCK_DIAG_BY_FAMILY, .nlmsg_flags = NLM_F_REQUEST};
  const bool ipv4 = local.is_ipv4();
  query.body.sdiag_family = ipv4 ? AF_INET : AF_INET6;
  query.body.sdiag_protocol = IPPROTO_TCP;
  inet_diag_sockid& id = query.body.id;
  id.idiag_sport = htons(local.port);
  id.idiag_dport = htons(remote.port);
  std::ranges::copy(local.address(ipv4), id.idiag_src);
  std::ranges::copy(remote.address(ipv4), id.idiag_dst);
  std::ranges::fill(id.idiag_cookie, INET_DIAG_NOCOOKIE);

  struct {
    nlmsghdr head;
    inet_diag_msg body;
  } answer{};
  // The kernel has answered by the time send() returns.
  const Fd diag(socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, NETLINK_SOCK_DIAG));
  if (!diag || send(diag.get(), &query, sizeof(query), 0) < 0 ||
      recv(diag.get(), &answer, sizeof(answer), 0) != static_cast<ssize_t>(sizeof(answer)) ||
      answer.head.nlmsg_type != SOCK_DIAG_BY_FAMILY) {
    return std::nullopt;
  }
  // If the connection is gone, the kernel gives a listener on its port.
  if (answer.body.idiag_state == TCP_LISTEN) return SocketOwner{};
  return SocketOwner{answer.body.idiag_uid, answer.body.idiag_inode};
}

std::optional<SocketOwner> search_proc(const TcpEnd& local, const TcpEnd& remote, bool ipv4) {
  const auto as_listed = [ipv4](const TcpEnd& end) {
    std::string text;
    for (const std::uint32_t word : end.address(ipv4)) text += fmt::format("{:08X}", word);
    return fmt::format("{}:{:04X}", text, end.port);
  };
  const std::string ends = fmt::format(" {} {} ", as_listed(local), as_listed(remote));
  std::ifstream table(ipv4 ? "/proc/self/net/tcp" : "/proc/self/net/tcp6");
  for (std::string line; std::getline(table, line);) {
    const std::size_t start = line.find(ends);
    if (start == std::string::npos) continue;
    // The state, the queues, the timer, the retransmits, the user, the probes, the inode.
    std::istringstream fields(line.substr(start + ends.size()));
    std::string skipped;
    SocketOwner owner;
    if (fields >> skipped >> skipped >> skipped >> skipped >> owner.user >> skipped >>
        owner.inode) {
      return owner;
    }
  }
  return std::nullopt;
}

// A user namespace shows all users that it does not map as one, usually `nobody`.
bool may_be_unmapped(uid_t user) {
  static const std::optional<uid_t> overflow = []() -> std::optional<uid_t> {
    std::uint64_t inside = 0;
    std::uint64_t outside = 0;
    std::uint64_t count = 0;
    std::ifstream("/proc/self/uid_map") >> inside >> outside >> count;
    if (count == UINT32_MAX) return std::nullopt;
    uid_t number = 0;
    return std::ifstream("/proc/sys/kernel/overflowuid") >> number ? number : 65534;
  }();
  return user == overflow;
}

}  // namespace

std::optional<uid_t> tcp_peer_user(const IpAddress& own, const IpAddress& peer) {
  // As the peer's socket sees them.
  const TcpEnd local(peer);
  const TcpEnd remote(own);
  if (local.is_ipv4() != remote.is_ipv4()) return std::nullopt;
  auto owner = query_sock_diag(local, remote);
  if (!owner && local.is_ipv4()) owner = search_proc(local, remote, true);
  if (!owner) owner = search_proc(local, remote, false);
  if (!owner || owner->inode == 0 || may_be_unmapped(owner->user)) return std::nullopt;
  return owner->user;
}

bool is_own_user_or_root(std::optional<uid_t> user) { return user == geteuid() || user == 0U; }

}  // namespace farblock::os
