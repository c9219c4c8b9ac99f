// The bridge's settings, and what their shorthands and defaults stand for.
#include <algorithm>
#include <filesystem>
#include <set>

#include "initiator/address.h"
#include "os/process/folders.h"
#include "os/text/lists.h"
#include "os/text/units.h"
#include "service/config/flags.h"
#include "service/config/keys.h"
#include "service/config/values.h"
#include "virtio/blk/blk.h"

namespace farblock::service {
namespace {

// HOST:PORT[/VOLUME] gains a transport. All else stays, for the address parser to judge.
std::string with_scheme(const std::string& address, const fabric::DomainOptions& fabric) {
  const std::string_view host_and_port = std::string_view(address).substr(0, address.find('/'));
  const std::size_t colon = host_and_port.find_last_not_of("0123456789");
  const bool has_port = colon != std::string_view::npos && host_and_port[colon] == ':' &&
                        colon + 1 < host_and_port.size();
  if (!has_port || initiator::is_disk_address(address)) return address;
  return fmt::format("{}://{}", implied_scheme(fabric), address);
}

Result<std::string> socket_in(const Value& value, const std::string& socket) {
  if (initiator::is_disk_address(socket)) {
    return fail(Errc::kInvalidArgument,
                "'{}' is an address; give the socket's path alone, such as vm.sock",
                printable(socket));
  }
  return socket.starts_with('@') ? socket : path_in(value, socket);
}

template <typename T>
Setting::Take store_seconds(T& into, bool allow_zero) {
  return store(into, [=](const std::string& text) { return parse_duration(text, allow_zero); });
}

// A guest makes a file name of it, under /dev/disk/by-id.
Result<std::string> read_serial(const std::string& text) {
  const auto plain = [](char letter) { return letter > ' ' && letter <= '~' && letter != '/'; };
  if (text.size() <= virtio::blk::kSerialBytes && std::ranges::all_of(text, plain)) return text;
  return fail(Errc::kInvalidArgument,
              "'{}' is not a serial number; write at most {} ASCII characters, with no space or /",
              printable(text), virtio::blk::kSerialBytes);
}

/// What the bridge sets for every disk that does not say otherwise.
struct DiskDefaults {
  std::optional<Key> key;
  std::chrono::milliseconds io_timeout{0};
  bool force = false;
  bool fixed_memory = false;
};

/// A disk while it is read. Its addresses can be judged only once --device is known.
struct DiskDraft {
  std::string socket;
  std::vector<Value> addresses;
  std::optional<Key> key;
  bool read_only = false;
  std::string serial;
  std::optional<std::chrono::milliseconds> io_timeout;
  std::optional<bool> force;
  std::optional<bool> fixed_memory;
  std::string place;

  Setting::Take take_socket() {
    return [this](const Value& value) {
      place = value.place;
      return store(socket, [&](const std::string& text) { return socket_in(value, text); })(value);
    };
  }

  Setting::Take take_address() {
    return [this](const Value& value) {
      addresses.push_back(value);
      return Result<>();
    };
  }

  Result<> take_table(const Value& table, const Table& outer) {
    const Table keys{
        {"socket", "PATH", "", take_socket()},
        {.key = "address", .form = "ADDRESS", .take = take_address(), .repeated = true},
        {"key-file", "PATH", "", store_key(key)},
        {"read-only", "", "", store_switch(read_only)},
        {"serial", "TEXT", "", store(serial, read_serial)},
        {"io-timeout", "SECONDS", "", store_seconds(io_timeout, true)},
        {"force", "", "", store_switch(force)},
        {"fixed-memory", "", "", store_switch(fixed_memory)}};
    FARBLOCK_TRY(take_all(keys, table.fields, outer));
    if (read_only && force.value_or(false)) {
      return fail(Errc::kInvalidArgument,
                  "{}: a read-only disk takes no volume from its writer; remove force or read-only",
                  table.place);
    }
    if (!socket.empty() && !addresses.empty()) return {};
    return fail(Errc::kInvalidArgument, "{}: add {}", table.place,
                socket.empty() ? "socket = \"PATH\"" : "address = \"tcp://HOST/VOLUME\"");
  }

  Result<> take_text(const Value& value) {
    const std::size_t equals = value.text.find('=');
    if (equals == std::string::npos || equals == 0 || equals + 1 == value.text.size()) {
      return fail(Errc::kInvalidArgument,
                  "'{}' is not a disk; write SOCKET=ADDRESS, such as vm.sock=tcp://HOST/VOLUME",
                  printable(value.text));
    }
    Value part = value;
    for (std::string& address : split_at_commas(value.text.substr(equals + 1))) {
      part.text = std::move(address);
      addresses.push_back(part);
    }
    part.text = value.text.substr(0, equals);
    return take_socket()(part);
  }

  [[nodiscard]] Result<bridge::DiskSettings> finish(const DiskDefaults& defaults,
                                                    const fabric::DomainOptions& fabric) const {
    bridge::DiskSettings disk{.socket = socket,
                              .key = key ? key : defaults.key,
                              .read_only = read_only,
                              .serial = serial,
                              .io_timeout = io_timeout.value_or(defaults.io_timeout),
                              .force = !read_only && force.value_or(defaults.force),
                              .fixed_memory = fixed_memory.value_or(defaults.fixed_memory)};
    for (const Value& value : addresses) {
      const auto address = address_in(value, with_scheme(value.text, fabric));
      if (!address) return fail(address.error(), "{}", value.place);
      disk.addresses.push_back(*address);
      const auto paths = initiator::parse_paths(disk.addresses);
      if (!paths) return fail(paths.error(), "{}", value.place);
    }
    return disk;
  }
};

class BridgeDraft {
 public:
  Table table() {
    bridge::Settings& bridge = settings_.bridge;
    const auto disk = [this](const Value& value) { return disks_.emplace_back().take_text(value); };
    const auto disk_table = [this](const Value& value, const Table& outer) {
      return disks_.emplace_back().take_table(value, outer);
    };
    Table own{{.key = "storage-server",
               .form = "ADDRESS",
               .help = "The volume; repeat it for other paths to the same one",
               .take = first_.take_address(),
               .repeated = true,
               .reloaded = true},
              {.key = "vhost",
               .form = "SOCKET",
               .help = "Where that volume is offered",
               .take = first_.take_socket(),
               .reloaded = true},
              {.key = "disk",
               .form = "SOCKET=ADDRESS",
               .help = "A disk, with other paths after commas; repeatable",
               .take = disk,
               .repeated = true,
               .reloaded = true,
               .take_table = disk_table},
              {.key = "key-file",
               .form = "PATH",
               .help = "The key that the targets ask for",
               .take = store_key(defaults_.key),
               .reloaded = true},
              {.key = "force",
               .help = "Take each volume from its present writer",
               .take = store_switch(defaults_.force),
               .reloaded = true},
              {.key = "fixed-memory",
               .help = "No guest has a balloon, so RDMA may pin its memory and copy nothing",
               .take = store_switch(defaults_.fixed_memory),
               .reloaded = true},
              {"control-timeout", "SECONDS", "For connecting, and for each control step (5)",
               store_seconds(bridge.control_timeout, false)},
              {.key = "io-timeout",
               .form = "SECONDS",
               .help = "How long requests wait for a lost target (0: without limit)",
               .take = store_seconds(defaults_.io_timeout, true),
               .reloaded = true},
              {"stop-timeout", "SECONDS",
               "How long a client that stops a ring waits for its requests (60)",
               store_seconds(bridge.stop_timeout, false)}};
    Table all = with_process_settings(std::move(own), settings_.process);
    const char* const doca = "As in DOCA's comch_to_rdma_zero_copy";
    all.push_back(
        {.key = "command-channel-name",
         .form = "NAME",
         .help = "In place of --vhost: a socket in the runtime folder (doca_storage_comch)",
         .take = store_text(channel_),
         .reloaded = true,
         .group = doca});
    all.push_back({.key = "representor",
                   .form = "DEVICE",
                   .help = "Accepted, and of no effect",
                   .take = [this](const Value& value) { return warn_of_representor(value); },
                   .reloaded = true,
                   .group = doca,
                   .letter = 'r'});
    return all;
  }

  Result<BridgeSettings> load(const Invocation& invocation) {
    FARBLOCK_TRY(take_invocation(table(), invocation, settings_.process));
    FARBLOCK_TRY(add_first_disk(invocation));
    std::set<std::filesystem::path> sockets;
    for (const DiskDraft& draft : disks_) {
      auto disk = draft.finish(defaults_, settings_.process.fabric);
      FARBLOCK_TRY(disk);
      if (!sockets.insert(std::filesystem::path(disk->socket).lexically_normal()).second) {
        return fail(Errc::kInvalidArgument, "{}: two disks have the socket {}; give each its own",
                    draft.place, disk->socket);
      }
      settings_.bridge.disks.push_back(std::move(*disk));
    }
    return std::move(settings_);
  }

 private:
  Result<> warn_of_representor(const Value& value) {
    settings_.warnings.push_back(
        fmt::format("--representor {} has no effect: the channel is a local socket, not DOCA Comch",
                    printable(value.text)));
    return {};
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
    // Finding the runtime folder makes it. A name with a slash is refused before that.
    if (first_.socket.empty() && (!invocation.check_only || channel_.find('/') != channel_.npos)) {
      auto socket = os::channel_socket(channel_);
      FARBLOCK_TRY(socket);
      first_.socket = std::move(*socket);
    }
    disks_.insert(disks_.begin(), first_);
    return {};
  }

  BridgeSettings settings_;
  DiskDraft first_;  ///< Of --storage-server and --vhost.
  std::vector<DiskDraft> disks_;
  DiskDefaults defaults_;
  std::string channel_;
};

}  // namespace

Table bridge_flags() { return declarations_of(BridgeDraft().table()); }

Result<BridgeSettings> load_bridge(const Invocation& invocation) {
  return BridgeDraft().load(invocation);
}

}  // namespace farblock::service
