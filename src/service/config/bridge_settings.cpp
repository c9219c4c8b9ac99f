#include "service/config/bridge_settings.h"

#include <algorithm>
#include <filesystem>
#include <set>

#include "initiator/address.h"
#include "os/bytes.h"
#include "os/process/folders.h"
#include "service/config/keys.h"
#include "service/config/volume_conflicts.h"
#include "virtio/blk/blk.h"
#include "volume/kinds.h"

namespace farblock::service {
namespace {

// Adds the transport to HOST:PORT[/VOLUME]. Anything else is left for the address parser to check.
std::string with_scheme(const std::string& address, const fabric::DomainOptions& fabric) {
  const std::string_view host_and_port = std::string_view(address).substr(0, address.find('/'));
  const std::size_t colon = host_and_port.find_last_not_of("0123456789");
  const bool has_port = colon != std::string_view::npos && host_and_port[colon] == ':' &&
                        colon + 1 < host_and_port.size();
  if (!has_port || initiator::is_disk_address(address)) return address;
  return fmt::format("{}://{}", implied_scheme(fabric), address);
}

Result<std::string> resolve_socket(const Value& value, const std::string& socket) {
  if (initiator::is_disk_address(socket) || is_volume_spec(socket)) {
    return fail(Errc::kInvalidArgument,
                "'{}' is an address; give the socket's path alone, such as vm.sock",
                printable(socket));
  }
  return socket.starts_with('@') ? socket : resolve_path(value, socket);
}

Result<Value> keep_value(const Value& value) { return value; }

// A guest uses the serial number in a file name under /dev/disk/by-id.
Result<std::string> read_serial(const Value& value) {
  std::string text = value.text();
  const auto plain = [](char letter) { return letter > ' ' && letter <= '~' && letter != '/'; };
  if (text.size() <= bridge::kMaxSerialBytes && std::ranges::all_of(text, plain)) return text;
  return fail(Errc::kInvalidArgument,
              "'{}' is not a serial number; write at most {} ASCII characters, with no space or /",
              printable(text), bridge::kMaxSerialBytes);
}

// Names the storage without its options, so that the default serial number does not depend on them.
std::string address_of(const volume::Spec& spec) {
  if (spec.kind == volume::Kind::kRam) return fmt::format("ram:{}", spec.size_bytes.value_or(0));
  if (spec.kind == volume::Kind::kRbd) return volume::name_of(spec.rbd);
  return "file:" + file_identity(spec.path, FileMatch::kByPath);
}

// The address does not tell one RAM volume from another.
std::string ram_serial(const std::string& socket) {
  return fmt::format("{}{:012x}", virtio::blk::kRamSerialPrefix,
                     stable_hash(file_identity(socket, FileMatch::kByPath)) >> 16);
}

/// Collects one disk's settings. Its addresses can be checked only once --device is known.
struct DiskBuilder {
  std::string socket;
  std::vector<Value> addresses;
  SpecKeys spec_keys;
  Value table;  ///< Its [[disk]] table, if it has one.
  std::optional<Key> key;
  bool read_only = false;
  std::string serial;
  std::optional<std::chrono::milliseconds> io_timeout;
  std::optional<bool> force;
  std::optional<bool> fixed_memory;
  std::string location;

  Setting& declare_socket(SettingTable& settings, const char* name, const char* form,
                          const char* help) {
    return settings.typed(name, socket, form, help, [this](const Value& value) {
      location = value.location;
      return resolve_socket(value, value.text());
    });
  }

  Result<> read_table(const Value& given, const SettingTable& outer) {
    table = given;
    SettingTable settings;
    declare_socket(settings, "socket", "PATH", "");
    settings.typed("address", addresses, "ADDRESS", "", keep_value);
    spec_keys.declare_sources(settings);
    settings.typed("key-file", key, "PATH", "", read_key);
    settings.toggle("read-only", read_only);
    settings.typed("serial", serial, "TEXT", "", read_serial);
    settings.seconds("io-timeout", io_timeout, "", Zero::kAllowed);
    settings.toggle("force", force);
    settings.toggle("fixed-memory", fixed_memory);
    spec_keys.declare_options(settings);
    FARBLOCK_TRY(settings.store(table.fields, &outer));
    if (!socket.empty() && (!addresses.empty() || spec_keys.has_source())) return {};
    return fail(Errc::kInvalidArgument, "{}: add {}", table.location,
                socket.empty() ? "socket = \"PATH\""
                               : "address = \"tcp://HOST/VOLUME\", or file = \"PATH\"");
  }

  /// Reads SOCKET=ADDRESS[,ADDRESS...] or SOCKET=SPEC.
  Result<> read_text(const Value& value) {
    const std::string text = value.text();
    const std::size_t equals = text.find('=');
    if (equals == std::string::npos || equals == 0 || equals + 1 == text.size() ||
        is_volume_spec(text)) {
      return fail(Errc::kInvalidArgument,
                  "'{}' is not a disk; write SOCKET=ADDRESS, such as vm.sock=tcp://HOST/VOLUME "
                  "or vm.sock=file:vm.img",
                  printable(text));
    }
    const std::string rest = text.substr(equals + 1);
    for (const std::string& address :
         is_volume_spec(rest) ? std::vector{rest} : split_at_commas(rest)) {
      addresses.emplace_back(value).scalar = address;
    }
    location = value.location;
    return assign(socket, resolve_socket(value, text.substr(0, equals)));
  }

  /// Adds the disk to `into`, and its volume if it is local.
  Result<> build(const bridge::DiskSettings& defaults, BridgeSettings& into) const {
    bridge::DiskSettings disk{.socket = socket,
                              .read_only = read_only,
                              .serial = serial,
                              .io_timeout = io_timeout.value_or(defaults.io_timeout),
                              .fixed_memory = fixed_memory.value_or(defaults.fixed_memory)};
    const auto is_spec = [](const Value& value) { return is_volume_spec(value.text()); };
    if (spec_keys.has_source() || std::ranges::any_of(addresses, is_spec)) {
      FARBLOCK_TRY(build_local(disk, into.local.volumes));
    } else {
      disk.key = key ? key : defaults.key;
      FARBLOCK_TRY(build_remote(disk, into.process.fabric));
    }
    if (disk.read_only && force.value_or(false)) {
      return fail(Errc::kInvalidArgument,
                  "{}: a read-only disk takes no volume from its writer; remove force or read-only",
                  table.location);
    }
    disk.force = !disk.read_only && force.value_or(defaults.force);
    into.bridge.disks.push_back(std::move(disk));
    return {};
  }

  Result<> build_local(bridge::DiskSettings& disk, std::vector<VolumeSettings>& volumes) const {
    if (addresses.size() > (spec_keys.has_source() ? 0 : 1)) {
      return fail(Errc::kInvalidArgument,
                  "{}: a disk has either one volume of its own or the addresses of targets; give "
                  "each volume its own disk",
                  addresses.back().location);
    }
    if (key) {
      return fail(Errc::kInvalidArgument, "{}: a local disk has no target; remove its key-file",
                  table.location);
    }
    auto spec = addresses.empty() ? spec_keys.build(table) : spec_keys.build_on(addresses.front());
    FARBLOCK_TRY(spec);
    disk.read_only = spec->read_only = spec->read_only || read_only;
    disk.volume = socket;
    disk.addresses = {address_of(*spec)};
    if (serial.empty() && spec->kind == volume::Kind::kRam) disk.serial = ram_serial(socket);
    volumes.push_back({.name = socket,
                       .spec = std::move(*spec),
                       .location = (addresses.empty() ? table : addresses.front()).location});
    return {};
  }

  Result<> build_remote(bridge::DiskSettings& disk, const fabric::DomainOptions& fabric) const {
    if (const Value* const option = spec_keys.first_option()) {
      return fail(Errc::kInvalidArgument,
                  "{}: that is for a local disk; set it in the target's [[volume]] table",
                  option->location);
    }
    for (const Value& value : addresses) {
      const auto address = resolve_address(value, with_scheme(value.text(), fabric));
      if (!address) return fail(address.error(), "{}", value.location);
      if (!initiator::is_disk_address(*address)) {
        return fail(Errc::kInvalidArgument,
                    "{}: '{}' is no address and no volume; write tcp://HOST[:PORT]/VOLUME, "
                    "rdma://..., ucx://... or shm:SOCKET/VOLUME, or for a local disk file:PATH, "
                    "ram:SIZE or rbd:POOL/IMAGE",
                    value.location, printable(*address));
      }
      disk.addresses.push_back(*address);
      const auto paths = initiator::parse_paths(disk.addresses);
      if (!paths) return fail(paths.error(), "{}", value.location);
    }
    return {};
  }
};

class BridgeSettingsBuilder {
 public:
  SettingTable table() {
    SettingTable table;
    declare_disk_settings(table);
    table.seconds("control-timeout", settings_.bridge.control_timeout,
                  "For connecting, and for each control step (5)");
    table
        .seconds("io-timeout", defaults_.io_timeout,
                 "How long requests wait for a lost target (0: without limit)", Zero::kAllowed)
        .reloadable();
    table.seconds("stop-timeout", settings_.bridge.stop_timeout,
                  "How long a client that stops a ring waits for its requests (60)");
    declare_process_settings(table, settings_.process);
    table.group("As in DOCA's comch_to_rdma_zero_copy");
    table
        .text("command-channel-name", channel_, "NAME",
              "In place of --vhost: a socket in the runtime folder (doca_storage_comch)")
        .reloadable();
    const auto warn = [this](const Value& value) {
      settings_.warnings.push_back(fmt::format(
          "--representor {} has no effect: the channel is a local socket, not DOCA Comch",
          printable(value.text())));
      return Result<>();
    };
    Setting& representor =
        table.custom("representor", "DEVICE", "Accepted, and of no effect", warn);
    representor.reloadable().aliases = "-r";
    return table;
  }

  Result<BridgeSettings> load(const Invocation& invocation) {
    FARBLOCK_TRY(store_invocation(table(), invocation, settings_.process));
    FARBLOCK_TRY(add_first_disk(invocation));
    std::set<std::filesystem::path> sockets;
    for (const DiskBuilder& builder : disks_) {
      FARBLOCK_TRY(builder.build(defaults_, settings_));
      if (!sockets.insert(std::filesystem::path(builder.socket).lexically_normal()).second) {
        return fail(Errc::kInvalidArgument, "{}: two disks have the socket {}; give each its own",
                    builder.location, builder.socket);
      }
    }
    return std::move(settings_);
  }

 private:
  void declare_disk_settings(SettingTable& table) {
    table
        .typed("storage-server", first_.addresses, "ADDRESS",
               "The volume; repeat it for other paths to the same one", keep_value)
        .reloadable();
    first_.declare_socket(table, "vhost", "SOCKET", "Where that volume is offered").reloadable();
    Setting& disk = table.custom(
        "disk", "SOCKET=ADDRESS", "A disk, with other paths or options after commas; repeatable",
        [this](const Value& value) { return disks_.emplace_back().read_text(value); });
    disk.repeated().reloadable().store_table = [this](const Value& value, const auto& outer) {
      return disks_.emplace_back().read_table(value, outer);
    };
    table.typed("key-file", defaults_.key, "PATH", "The key that the targets ask for", read_key)
        .reloadable();
    table.toggle("force", defaults_.force, "Take each volume from its present writer").reloadable();
    table
        .toggle("fixed-memory", defaults_.fixed_memory,
                "No guest has a balloon, so RDMA may pin its memory and copy nothing")
        .reloadable();
  }

  // A file may have no disk, so that a reload can remove the last.
  Result<> add_first_disk(const Invocation& invocation) {
    const bool has_socket = !first_.socket.empty() || !channel_.empty();
    if (first_.addresses.empty()) {
      if (!has_socket && (!disks_.empty() || !invocation.config_file.empty())) return {};
      return fail(Errc::kInvalidArgument,
                  "--storage-server is missing; write --storage-server ADDRESS --vhost SOCKET, or "
                  "--disk SOCKET=ADDRESS");
    }
    if (!first_.socket.empty() && !channel_.empty()) {
      return fail(Errc::kInvalidArgument,
                  "--vhost and --command-channel-name both name the disk's socket; give one");
    }
    // channel_socket() creates the runtime folder, so --check calls it only to refuse a bad name.
    if (first_.socket.empty() && (!invocation.check_only || channel_.find('/') != channel_.npos)) {
      FARBLOCK_TRY(assign(first_.socket, os::channel_socket(channel_)));
    }
    disks_.insert(disks_.begin(), first_);
    return {};
  }

  BridgeSettings settings_;
  DiskBuilder first_;  ///< The disk of --storage-server and --vhost.
  std::vector<DiskBuilder> disks_;
  bridge::DiskSettings defaults_;  ///< For every disk that does not have its own.
  std::string channel_;
};

}  // namespace

void declare_bridge_flags(SettingTable& flags, Invocation& into) {
  declare_daemon_flags(flags, BridgeSettingsBuilder().table(), into);
}

Result<BridgeSettings> load_bridge(const Invocation& invocation) {
  return BridgeSettingsBuilder().load(invocation);
}

}  // namespace farblock::service
