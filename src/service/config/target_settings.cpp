#include "service/config/target_settings.h"

#include <sys/socket.h>

#include <algorithm>

#include "fabric/setup/address.h"
#include "os/fd.h"
#include "os/text/lists.h"
#include "service/config/exposure.h"
#include "service/config/keys.h"
#include "service/config/nvme_settings.h"
#include "target/nvmf/address.h"

namespace farblock::service {
namespace {

constexpr std::uint64_t kDefaultBlockCount = 128;
constexpr std::uint32_t kDefaultBlockBytes = 4096;
constexpr const char* kDefaultVolumeName = "default";

// The IPv6 wildcard takes IPv4 too, but a kernel may be without IPv6.
const char* wildcard_address() {
  return os::Fd(socket(AF_INET6, SOCK_STREAM | SOCK_CLOEXEC, 0)) ? "[::]" : "0.0.0.0";
}

Result<Value> read_listener(Value value) {
  if (target::nvmf::Address::is_meant(value.text())) {
    FARBLOCK_TRY(target::nvmf::Address::parse(value.text()));
    return value;
  }
  FARBLOCK_TRY(assign(value.scalar, resolve_address(value, value.text())));
  if (const auto address = fabric::Address::parse(value.text()); !address) {
    return fail(address.error().code, "{}; for NVMe hosts, nvme+tcp://HOST or nvme+rdma://HOST",
                address.error().message);
  }
  return value;
}

class TargetSettingsBuilder {
 public:
  SettingTable table() {
    SettingTable table;
    table.typed("listen", listeners_, "ADDRESS",
                "Where to listen; repeatable (tcp://127.0.0.1:7420)", read_listener);
    Setting& volume = table.typed("volume", settings_.volumes, "NAME=SPEC",
                                  "A volume to serve; repeatable", read_volume);
    volume.reloadable().store_table = [this](const Value& value, const SettingTable& outer) {
      return assign(settings_.volumes.emplace_back(), read_volume_table(value, outer));
    };
    Setting& pool = table.typed("pool", settings_.pool, "SPEC",
                                "Serve the volumes in dir:PATH or rbd:POOL, and let clients make "
                                "more",
                                read_pool);
    pool.reloadable().store_table = [this](const Value& value, const SettingTable& outer) {
      return assign(settings_.pool, read_pool_table(value, outer));
    };
    Setting& keys =
        table.custom("key-file", "[NAME=]PATH", "Let in only the holders of these keys; repeatable",
                     [this](const Value& value) { return add_key(value); });
    keys.repeated().reloadable();
    table
        .toggle("insecure", settings_.access.insecure,
                "Allow ucx over TCP and, with no key, let in everyone who can reach an address")
        .reloadable();
    declare_process_settings(table, settings_.process);
    declare_doca_settings(table);
    return table;
  }

  Result<TargetSettings> load(const Invocation& invocation) {
    FARBLOCK_TRY(store_invocation(table(), invocation, settings_.process));
    const bool has_file = !invocation.config_file.empty();
    FARBLOCK_TRY(finish_listeners());
    if (const Result<> added = add_doca_volume(has_file); !added) {
      return fail(added.error(), "{}", doca_location_);
    }
    FARBLOCK_TRY(finish_volumes());
    if (settings_.pool) FARBLOCK_TRY(check_pool_keys(*settings_.pool, settings_.access));
    if (has_file) settings_.own_files.push_back(invocation.config_file);
    FARBLOCK_TRY(finish_nvme_access(settings_, settings_.listen, has_file));
    return std::move(settings_);
  }

 private:
  void declare_doca_settings(SettingTable& table) {
    table.group("As in DOCA's target_rdma");
    table.typed("listen-port", port_, "N",
                "Listen on this port of every address: tcp, or rdma with --device",
                [](const Value& value) {
                  return read_count(value.scalar, 0, UINT16_MAX).map([&](auto) { return value; });
                });
    const auto declare = [&](auto name, auto& into, auto form, auto help, auto read) {
      const auto locate_and_read = [this, read](const Value& value) {
        doca_location_ = value.location;
        return read(value);
      };
      table.typed(name, into, form, help, locate_and_read).reloadable();
    };
    declare("block-count", block_count_, "N",
            "Blocks of the RAM volume that is served when there is no --volume (128)",
            [](const Value& value) { return read_count(value.scalar, 1, UINT32_MAX); });
    declare("block-size", block_size_bytes_, "SIZE", "That volume's block size (4096)",
            [](const Value& value) { return volume::parse_block_size(value.scalar); });
    declare("binary-content", content_, "FILE", "The RAM volume's first content",
            [](const Value& value) { return resolve_path(value, value.text()); });
  }

  Result<> add_key(const Value& value) {
    const auto file = read_named_key(value);
    FARBLOCK_TRY(file);
    settings_.own_files.push_back(file->path);
    const NamedKey* const key = &file->named;
    std::vector<NamedKey>& keys = settings_.access.keys;
    const auto same = std::ranges::find(keys, key->key, &NamedKey::key);
    if (same != keys.end() && same->name != key->name) {
      return fail(Errc::kInvalidArgument,
                  "{} and {} are the same key; make another with `farblock keygen PATH`",
                  same->name, key->name);
    }
    if (same != keys.end()) return {};
    keys.push_back(*key);
    key_files_.push_back(*file);
    return {};
  }

  Result<> finish_listeners() {
    if (port_) {
      port_->scalar = fmt::format("{}://{}:{}", implied_scheme(settings_.process.fabric),
                                  wildcard_address(), port_->text());
      listeners_.push_back(*port_);
    }
    for (const Value& listener : listeners_) {
      settings_.listen.push_back(listener.text());
      if (settings_.access.insecure) continue;
      const Result<> allowed =
          check_exposure(listener.text(), !settings_.access.keys.empty(), !listener.file.empty());
      if (!allowed) return fail(allowed.error(), "{}", listener.location);
    }
    if (listeners_.empty()) {
      settings_.listen.push_back(fmt::format("tcp://127.0.0.1:{}", fabric::kDefaultPort));
    }
    return {};
  }

  // A file without volumes gets no default one, so that a reload can remove the last volume.
  Result<> add_doca_volume(bool has_file) {
    std::vector<VolumeSettings>& volumes = settings_.volumes;
    if (volumes.empty() && ((!has_file && !settings_.pool) || !doca_location_.empty())) {
      const std::uint32_t block_bytes = block_size_bytes_.value_or(kDefaultBlockBytes);
      const std::uint64_t size_bytes = block_count_.value_or(kDefaultBlockCount) * block_bytes;
      volumes.push_back({.name = kDefaultVolumeName,
                         .spec = {.size_bytes = size_bytes, .block_size_bytes = block_bytes},
                         .location = "volume"});
    } else if (block_count_ || block_size_bytes_) {
      return fail(Errc::kInvalidArgument,
                  "--block-count and --block-size do not go with --volume; write "
                  "--volume NAME=ram:SIZE,block-size=SIZE");
    }
    if (content_.empty()) return {};
    const auto in_ram = [](const auto& volume) { return volume.spec.kind == volume::Kind::kRam; };
    if (const auto count = std::ranges::count_if(volumes, in_ram); count != 1) {
      return fail(Errc::kInvalidArgument,
                  "--binary-content needs exactly one ram: volume, and there are {}", count);
    }
    std::ranges::find_if(volumes, in_ram)->spec.path = content_;
    return {};
  }

  Result<> finish_volumes() {
    target::AccessConfig& access = settings_.access;
    for (const VolumeSettings& volume : settings_.volumes) {
      if (!access.rights.emplace(volume.name, volume.rights).second) {
        return fail(Errc::kInvalidArgument, "{}: two volumes are named {}; rename one",
                    volume.location, volume.name);
      }
    }
    access.rotating_keys = find_rotating_keys(key_files_);
    FARBLOCK_TRY(target::check({.keys = access.keys}));
    Result<> checked = target::check(access, texts_of(settings_.volumes, &VolumeSettings::name));
    if (checked) return {};
    // The error should give the line of the volume at fault. Each volume's own lists come first.
    for (const bool alone : {true, false}) {
      for (const VolumeSettings& volume : settings_.volumes) {
        const target::AccessConfig own{access.keys, {{volume.name, volume.rights}}};
        const Result<> one = target::check(alone ? own : access, {&volume.name, 1});
        if (!one) return fail(one.error(), "{}", volume.location);
      }
    }
    return checked;
  }

  TargetSettings settings_;
  std::vector<KeyFile> key_files_;
  std::vector<Value> listeners_;
  std::optional<Value> port_;
  std::optional<std::uint64_t> block_count_;
  std::optional<std::uint32_t> block_size_bytes_;
  std::string content_;
  std::string doca_location_;  ///< Where the last of the three above was given.
};

}  // namespace

void declare_target_flags(SettingTable& flags, Invocation& into) {
  declare_daemon_flags(flags, TargetSettingsBuilder().table(), into);
}

Result<TargetSettings> load_target(const Invocation& invocation) {
  return TargetSettingsBuilder().load(invocation);
}

}  // namespace farblock::service
