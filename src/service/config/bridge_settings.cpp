#include "service/config/bridge_settings.h"

#include <algorithm>
#include <filesystem>
#include <set>

#include "initiator/address.h"
#include "os/process/folders.h"
#include "service/config/keys.h"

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
  if (initiator::is_disk_address(socket)) {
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

/// Collects one disk's settings. Its addresses can be checked only once --device is known.
struct DiskBuilder {
  std::string socket;
  std::vector<Value> addresses;
  std::optional<Key> key;
  bool read_only = false;
  std::string serial;
  std::optional<std::chrono::milliseconds> io_timeout;
  std::optional<bool> force;
  std::optional<bool> fixed_memory;
  std::string location;

  Setting& declare_socket(SettingTable& table, const char* name, const char* form,
                          const char* help) {
    return table.typed(name, socket, form, help, [this](const Value& value) {
      location = value.location;
      return resolve_socket(value, value.text());
    });
  }

  Result<> read_table(const Value& table, const SettingTable& outer) {
    SettingTable settings;
    declare_socket(settings, "socket", "PATH", "");
    settings.typed("address", addresses, "ADDRESS", "", keep_value);
    settings.typed("key-file", key, "PATH", "", read_key);
    settings.toggle("read-only", read_only);
    settings.typed("serial", serial, "TEXT", "", read_serial);
    settings.seconds("io-timeout", io_timeout, "", Zero::kAllowed);
    settings.toggle("force", force);
    settings.toggle("fixed-memory", fixed_memory);
    FARBLOCK_TRY(settings.store(table.fields, &outer));
    if (read_only && force.value_or(false)) {
      return fail(Errc::kInvalidArgument,
                  "{}: a read-only disk takes no volume from its writer; remove force or read-only",
                  table.location);
    }
    if (!socket.empty() && !addresses.empty()) return {};
    return fail(Errc::kInvalidArgument, "{}: add {}", table.location,
                socket.empty() ? "socket = \"PATH\"" : "address = \"tcp://HOST/VOLUME\"");
  }

  /// Reads SOCKET=ADDRESS[,ADDRESS...].
  Result<> read_text(const Value& value) {
    const std::string text = value.text();
    const std::size_t equals = text.find('=');
    if (equals == std::string::npos || equals == 0 || equals + 1 == text.size()) {
      return fail(Errc::kInvalidArgument,
                  "'{}' is not a disk; write SOCKET=ADDRESS, such as vm.sock=tcp://HOST/VOLUME",
                  printable(text));
    }
    for (const std::string& address : split_at_commas(text.substr(equals + 1))) {
      addresses.emplace_back(value).scalar = address;
    }
    location = value.location;
    return assign(socket, resolve_socket(value, text.substr(0, equals)));
  }

  [[nodiscard]] Result<bridge::DiskSettings> build(const bridge::DiskSettings& defaults,
                                                   const fabric::DomainOptions& fabric) const {
    bridge::DiskSettings disk{.socket = socket,
                              .key = key ? key : defaults.key,
                              .read_only = read_only,
                              .serial = serial,
                              .io_timeout = io_timeout.value_or(defaults.io_timeout),
                              .force = !read_only && force.value_or(defaults.force),
                              .fixed_memory = fixed_memory.value_or(defaults.fixed_memory)};
    for (const Value& value : addresses) {
      const auto address = resolve_address(value, with_scheme(value.text(), fabric));
      if (!address) return fail(address.error(), "{}", value.location);
      disk.addresses.push_back(*address);
      const auto paths = initiator::parse_paths(disk.addresses);
      if (!paths) return fail(paths.error(), "{}", value.location);
    }
    return disk;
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
      auto disk = builder.build(defaults_, settings_.process.fabric);
      FARBLOCK_TRY(disk);
      if (!sockets.insert(std::filesystem::path(disk->socket).lexically_normal()).second) {
        return fail(Errc::kInvalidArgument, "{}: two disks have the socket {}; give each its own",
                    builder.location, disk->socket);
      }
      settings_.bridge.disks.push_back(std::move(*disk));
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
    Setting& disk =
        table.custom("disk", "SOCKET=ADDRESS", "A disk, with other paths after commas; repeatable",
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
