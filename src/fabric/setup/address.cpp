#include "fabric/setup/address.h"

#include <algorithm>
#include <cctype>
#include <charconv>

#include "fabric/setup/providers.h"
#include "os/error.h"
#include "os/text/lists.h"

namespace farblock::fabric {
namespace {

Failure bad_address(std::string_view text, std::string_view why) {
  return fail(Errc::kInvalidArgument,
              "address '{}' {}; write tcp://HOST[:PORT], rdma://HOST[:PORT], ucx://HOST[:PORT] or "
              "shm:SOCKET",
              printable(text), why);
}

bool is_host_letter(unsigned char letter) {
  return std::isalnum(letter) != 0 ||
         std::string_view(".-_:%").find(letter) != std::string_view::npos;
}

}  // namespace

Result<Address> Address::parse(std::string_view text) {
  Address address;
  const std::size_t colon = text.find(':');
  address.scheme = lower_case(text.substr(0, colon));
  if (colon == std::string_view::npos || std::ranges::count(kSchemes, address.scheme) == 0) {
    return bad_address(text, "does not start with a known transport");
  }
  if (text.find('\0') != std::string_view::npos) return bad_address(text, "holds a NUL byte");
  std::string_view rest = text.substr(colon + 1);
  const bool slashes = rest.starts_with("//");
  if (slashes) rest.remove_prefix(2);
  if (capabilities_of(address.scheme).uses_socket_path) {
    if (rest.empty()) return bad_address(text, "names no socket");
    address.path = rest;
    return address;
  }
  if (!slashes) return bad_address(text, "lacks the two slashes");
  if (rest.size() > 1 && rest.front() == '@') {
    address.path = rest.substr(1);
    return address;
  }

  const auto parts = parse_host_and_port(rest, kDefaultPort);
  if (!parts) return bad_address(text, parts.error().message);
  address.host = parts->host;
  address.port = parts->port;
  return address;
}

Result<HostAndPort> parse_host_and_port(std::string_view text, std::uint16_t default_port) {
  HostAndPort address{"", default_port};
  if (text.starts_with('[')) {
    const std::size_t close = text.find(']');
    if (close == std::string_view::npos)
      return fail(Errc::kInvalidArgument, "lacks a closing bracket");
    address.host = text.substr(1, close - 1);
    text.remove_prefix(close + 1);
  } else if (std::count(text.begin(), text.end(), ':') > 1) {
    return fail(Errc::kInvalidArgument, "needs brackets around an IPv6 host, as in [::1]:{}",
                default_port);
  } else {
    address.host = text.substr(0, text.find(':'));
    text.remove_prefix(address.host.size());
  }
  if (address.host.empty() || !std::ranges::all_of(address.host, is_host_letter)) {
    return fail(Errc::kInvalidArgument, "has no valid host");
  }
  if (text.empty()) return address;
  const char* const end = text.data() + text.size();
  const auto [stop, problem] = std::from_chars(text.data() + 1, end, address.port);
  if (text.front() != ':' || problem != std::errc() || stop != end) {
    return fail(Errc::kInvalidArgument, "has no port from 0 to 65535 after its host");
  }
  return address;
}

Result<os::IpAddress> parse_source(const std::string& text) {
  if (auto bare = os::parse_ip(text, 0)) return bare;
  if (const auto parts = Address::parse("tcp://" + text + (text.ends_with(']') ? ":0" : ""))) {
    if (auto with_port = os::parse_ip(parts->host, parts->port)) return with_port;
  }
  return fail(Errc::kInvalidArgument,
              "the source '{}' is not an IP address; write one such as 192.0.2.1 or 192.0.2.1:5000",
              printable(text));
}

std::string Address::to_string() const {
  if (capabilities_of(scheme).uses_socket_path)
    return scheme + (path.starts_with("//") ? "://" : ":") + path;
  if (!path.empty()) return fmt::format("{}://@{}", scheme, path);
  return host.find(':') == std::string::npos ? fmt::format("{}://{}:{}", scheme, host, port)
                                             : fmt::format("{}://[{}]:{}", scheme, host, port);
}

}  // namespace farblock::fabric
