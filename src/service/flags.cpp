// Spells out the shorthands of the command line, most of which are DOCA's.
#include "service/flags.h"

#include <sys/socket.h>

#include "farblock/fabric.h"
#include "initiator/address.h"
#include "os/error.h"
#include "os/fd.h"
#include "os/folders.h"
#include "os/text.h"

namespace farblock::service {
namespace {

constexpr std::uint32_t kDefaultBlockCount = 128;
constexpr std::uint32_t kDefaultBlockBytes = 4096;
constexpr const char* kDefaultVolumeName = "default";

const char* implied_scheme(const fabric::DomainOptions& fabric) {
  return fabric.device.empty() ? "tcp" : "rdma";
}

// The IPv6 wildcard takes IPv4 too, but a kernel may be without IPv6.
const char* every_address() {
  return os::Fd(socket(AF_INET6, SOCK_STREAM | SOCK_CLOEXEC, 0)) ? "[::]" : "0.0.0.0";
}

Result<> add_default_volume(const TargetFlags& flags, std::vector<VolumeSettings>& volumes) {
  if (volumes.empty()) {
    const std::uint32_t block_bytes = flags.block_size_bytes.value_or(kDefaultBlockBytes);
    const std::uint64_t blocks = flags.block_count.value_or(kDefaultBlockCount);
    volumes.push_back({kDefaultVolumeName,
                       {.size_bytes = blocks * block_bytes, .block_size_bytes = block_bytes}});
  } else if (flags.block_count || flags.block_size_bytes) {
    return fail(Errc::kInvalidArgument,
                "--block-count and --block-size do not go with --volume; write "
                "--volume NAME=ram:SIZE,block-size=SIZE");
  }
  return {};
}

Result<> add_content(const std::string& path, std::vector<VolumeSettings>& volumes) {
  std::vector<volume::Spec*> in_ram;
  for (VolumeSettings& one : volumes) {
    if (one.spec.kind == volume::Kind::kRam) in_ram.push_back(&one.spec);
  }
  if (in_ram.size() != 1) {
    return fail(Errc::kInvalidArgument,
                "--binary-content needs exactly one ram: volume, and there are {}", in_ram.size());
  }
  in_ram.front()->path = path;
  return {};
}

// HOST:PORT[/VOLUME] gains a transport. All else stays, for the address parser to judge.
std::string with_scheme(const std::string& address, const fabric::DomainOptions& fabric) {
  const std::string_view host_and_port = std::string_view(address).substr(0, address.find('/'));
  const std::size_t colon = host_and_port.find_last_not_of("0123456789");
  const bool has_port = colon != std::string_view::npos && host_and_port[colon] == ':' &&
                        colon + 1 < host_and_port.size();
  if (!has_port || initiator::is_disk_address(address)) return address;
  return fmt::format("{}://{}", implied_scheme(fabric), address);
}

Result<std::string> socket_of(const BridgeFlags& flags) {
  if (flags.vhost_socket.empty()) return os::channel_socket(flags.command_channel_name);
  if (flags.command_channel_name.empty()) return flags.vhost_socket;
  return fail(Errc::kInvalidArgument,
              "--vhost and --command-channel-name both name the disk's socket; give one");
}

}  // namespace

Result<VolumeSettings> parse_volume(std::string_view text) {
  const std::size_t equals = text.find('=');
  if (equals == std::string_view::npos || text.find(':') < equals) {
    return fail(Errc::kInvalidArgument,
                "'{}' does not start with a name; write NAME=ram:SIZE or NAME=file:PATH",
                printable(text));
  }
  auto spec = volume::parse_spec(text.substr(equals + 1));
  FARBLOCK_TRY(spec);
  return VolumeSettings{std::string(text.substr(0, equals)), std::move(*spec)};
}

Result<bridge::DiskSettings> parse_disk(std::string_view text) {
  const std::size_t equals = text.find('=');
  if (equals == std::string_view::npos || equals == 0 || equals + 1 == text.size()) {
    return fail(Errc::kInvalidArgument,
                "'{}' is not a disk; write SOCKET=ADDRESS, such as vm.sock=tcp://HOST/VOLUME",
                printable(text));
  }
  return bridge::DiskSettings{std::string(text.substr(0, equals)),
                              split_at_commas(text.substr(equals + 1))};
}

Result<TargetSettings> settings_from(const TargetFlags& flags) {
  TargetSettings settings = flags.settings;
  if (flags.listen_port) {
    settings.listen.push_back(fmt::format("{}://{}:{}", implied_scheme(settings.fabric),
                                          every_address(), *flags.listen_port));
  }
  if (settings.listen.empty()) {
    settings.listen.push_back(fmt::format("tcp://127.0.0.1:{}", fabric::kDefaultPort));
  }
  FARBLOCK_TRY(add_default_volume(flags, settings.volumes));
  if (!flags.binary_content.empty()) {
    FARBLOCK_TRY(add_content(flags.binary_content, settings.volumes));
  }
  return settings;
}

Result<BridgeSettings> settings_from(const BridgeFlags& flags) {
  BridgeSettings settings = flags.settings;
  std::vector<bridge::DiskSettings>& disks = settings.bridge.disks;
  if (!flags.storage_servers.empty()) {
    auto socket = socket_of(flags);
    FARBLOCK_TRY(socket);
    disks.insert(disks.begin(), {std::move(*socket), flags.storage_servers});
  } else if (disks.empty() || !flags.vhost_socket.empty() || !flags.command_channel_name.empty()) {
    return fail(Errc::kInvalidArgument,
                "--storage-server is missing; write --storage-server ADDRESS --vhost SOCKET, or "
                "--disk SOCKET=ADDRESS");
  }
  for (bridge::DiskSettings& disk : disks) {
    for (std::string& address : disk.addresses) {
      address = with_scheme(address, settings.bridge.fabric);
    }
  }
  if (!flags.representor.empty()) {
    settings.warnings.push_back(
        fmt::format("--representor {} has no effect: the channel is a local socket, not DOCA Comch",
                    printable(flags.representor)));
  }
  return settings;
}

}  // namespace farblock::service
