#include "initiator/address.h"

#include <sys/stat.h>

#include <algorithm>
#include <cctype>

#include "fabric/setup/address.h"
#include "fabric/setup/providers.h"
#include "os/error.h"
#include "os/file.h"
#include "os/socket/socket.h"
#include "protocol/native/control.h"

namespace farblock::initiator {
namespace {

constexpr std::size_t kNotFound = std::string_view::npos;

Failure bad_address(std::string_view text, std::string_view why) {
  return fail(Errc::kInvalidArgument,
              "address '{}' {}; write tcp://HOST[:PORT]/VOLUME, rdma://HOST[:PORT]/VOLUME, "
              "ucx://HOST[:PORT]/VOLUME, shm:SOCKET/VOLUME or vhost:SOCKET",
              printable(text), why);
}

// The word before the first colon, in lower case; empty if there is no such word.
std::string scheme_of(std::string_view text) {
  std::string scheme;
  for (const unsigned char letter : text) {
    if (letter == ':') return scheme;
    if (std::isalnum(letter) == 0 && letter != '+') break;
    scheme += static_cast<char>(std::tolower(letter));
  }
  return "";
}

bool is_known(const std::string& scheme) {
  return scheme == "vhost" || std::ranges::count(fabric::kSchemes, scheme) != 0;
}

// Returns the position of the slash before the volume's name.
std::size_t find_shm_volume(std::string_view path) {
  const std::size_t slash = path.rfind('/');
  if (slash == kNotFound || slash == 0) return kNotFound;
  if (os::has_file_type(S_IFSOCK, path)) return kNotFound;
  return os::has_file_type(S_IFDIR, path.substr(0, slash)) ? kNotFound : slash;
}

}  // namespace

Result<DiskAddress> DiskAddress::parse(std::string_view text) {
  DiskAddress address;
  address.scheme = scheme_of(text);
  if (address.scheme.starts_with("nvme")) {
    return fail(
        Errc::kInvalidArgument,
        "address '{}' is for NVMe hosts, which use `nvme connect`; give one of the target's "
        "other addresses, such as tcp://HOST/VOLUME, after adding one with --listen if need be",
        printable(text));
  }
  if (!is_known(address.scheme)) return bad_address(text, "does not start with a known transport");
  if (text.find('\0') != kNotFound) return bad_address(text, "holds a NUL byte");
  std::string_view rest = text.substr(address.scheme.size() + 1);
  if (rest.starts_with("//")) rest.remove_prefix(2);
  const bool local =
      address.scheme == "vhost" || fabric::capabilities_of(address.scheme).uses_socket_path;
  if (local && rest.empty()) return bad_address(text, "names no socket");
  if (address.scheme == "vhost") {
    address.target = rest;
    return address;
  }

  if (const std::size_t slash = local ? find_shm_volume(rest) : rest.find('/');
      slash != kNotFound) {
    address.volume = rest.substr(slash + 1);
    if (!address.volume.empty() && !protocol::is_volume_name(address.volume)) {
      return bad_address(text, "has no valid volume name after its last slash");
    }
    text.remove_suffix(rest.size() - slash);
  }
  const auto target = fabric::Address::parse(text);
  FARBLOCK_TRY(target);
  address.target = target->to_string();
  return address;
}

bool DiskAddress::has_host_name() const {
  const auto parsed = fabric::Address::parse(target);
  return parsed && !parsed->host.empty() && !os::parse_ip(parsed->host, parsed->port);
}

std::string DiskAddress::to_string() const {
  if (scheme == kLocalScheme) return target;
  if (scheme == "vhost") return (target.starts_with("//") ? "vhost://" : "vhost:") + target;
  if (!volume.empty()) return target + "/" + volume;
  // The socket's last part must not be taken for a volume.
  const bool splits = fabric::capabilities_of(scheme).uses_socket_path &&
                      find_shm_volume(target.substr(scheme.size() + 1)) != kNotFound;
  return splits ? target + "/" : target;
}

Result<std::vector<DiskAddress>> parse_paths(const std::vector<std::string>& texts) {
  if (texts.empty()) return fail(Errc::kInvalidArgument, "a disk needs at least one address");
  std::vector<DiskAddress> addresses;
  for (const std::string& text : texts) {
    auto address = DiskAddress::parse(text);
    FARBLOCK_TRY(address);
    if (address->scheme == "vhost") {
      return fail(
          Errc::kInvalidArgument,
          "'{}' is not a target's address; write tcp://, rdma://, ucx:// or shm:", printable(text));
    }
    if (!addresses.empty() && address->scheme != addresses.front().scheme) {
      return fail(Errc::kInvalidArgument, "the paths to one disk must share a transport: {} and {}",
                  addresses.front().to_string(), address->to_string());
    }
    addresses.push_back(std::move(*address));
  }
  return addresses;
}

std::string resolve_target(const std::string& target, const os::WorkingFolder& folder) {
  const std::string prefix = "shm:";
  return target.starts_with(prefix) ? prefix + folder.resolve(target.substr(prefix.size()))
                                    : target;
}

bool is_disk_address(std::string_view text) {
  const std::string scheme = scheme_of(text);
  return is_known(scheme) || (!scheme.empty() && text.substr(scheme.size()).starts_with("://"));
}

}  // namespace farblock::initiator
