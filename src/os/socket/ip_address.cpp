// IP addresses and name lookup.
#include <arpa/inet.h>
#include <netdb.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>

#include "os/error.h"
#include "os/socket/socket.h"

namespace farblock::os {
namespace {

const sockaddr_in& as_v4(const IpAddress& ip) {
  return reinterpret_cast<const sockaddr_in&>(ip.storage);
}

const sockaddr_in6& as_v6(const IpAddress& ip) {
  return reinterpret_cast<const sockaddr_in6&>(ip.storage);
}

Result<std::vector<IpAddress>> look_up(const std::string& host, std::uint16_t port, int flags) {
  const addrinfo hints{.ai_flags = flags | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const int status = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found);
  if (status != 0) {
    const bool silent = status == EAI_AGAIN;
    return fail(Errc::kNotFound, "cannot find host '{}': {}; check {}, or give an IP address",
                printable(host), silent ? "no name server has answered" : gai_strerror(status),
                silent ? "/etc/resolv.conf" : "the name");
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owned(found, freeaddrinfo);
  std::vector<IpAddress> addresses;
  for (const addrinfo* entry = found; entry != nullptr; entry = entry->ai_next) {
    addresses.push_back(IpAddress::from(entry->ai_addr));
  }
  return addresses;
}

}  // namespace

IpAddress IpAddress::from(const sockaddr* address) {
  IpAddress ip;
  ip.storage.ss_family = address->sa_family;
  std::memcpy(&ip.storage, address, ip.size());
  return ip;
}

socklen_t IpAddress::size() const {
  return family() == AF_INET6 ? sizeof(sockaddr_in6) : sizeof(sockaddr_in);
}

std::uint16_t IpAddress::port() const {
  return ntohs(family() == AF_INET6 ? as_v6(*this).sin6_port : as_v4(*this).sin_port);
}

std::string IpAddress::host() const {
  std::array<char, NI_MAXHOST> text{};
  getnameinfo(get(), size(), text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  return text.data();
}

std::string IpAddress::to_string() const {
  return family() == AF_INET6 ? fmt::format("[{}]:{}", host(), port())
                              : fmt::format("{}:{}", host(), port());
}

bool IpAddress::is_wildcard() const {
  return family() == AF_INET6 ? IN6_IS_ADDR_UNSPECIFIED(&as_v6(*this).sin6_addr)
                              : as_v4(*this).sin_addr.s_addr == INADDR_ANY;
}

bool IpAddress::is_loopback() const {
  if (family() != AF_INET6) return ntohl(as_v4(*this).sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
  const in6_addr& address = as_v6(*this).sin6_addr;
  return IN6_IS_ADDR_LOOPBACK(&address) ||
         (IN6_IS_ADDR_V4MAPPED(&address) && address.s6_addr[12] == IN_LOOPBACKNET);
}

Result<IpAddress> parse_ip(const std::string& host, std::uint16_t port) {
  const auto found = look_up(host, port, AI_NUMERICHOST);
  if (!found) return fail(Errc::kNotFound, "'{}' is not an IP address", printable(host));
  return found->front();
}

Result<std::vector<IpAddress>> resolve(const std::string& host, std::uint16_t port) {
  return look_up(host, port, 0);
}

Result<bool> is_loopback_only(const std::string& host) {
  const auto ips = resolve(host, 0);
  FARBLOCK_TRY(ips);
  return std::ranges::all_of(*ips, &IpAddress::is_loopback);
}

}  // namespace farblock::os
