// The target's settings, and what their shorthands and defaults stand for.
#include <sys/socket.h>

#include <algorithm>
#include <limits>

#include "fabric/setup/address.h"
#include "os/fd.h"
#include "service/config/flags.h"
#include "service/config/keys.h"
#include "service/config/ucx_ports.h"
#include "service/config/values.h"
#include "service/config/volume_settings.h"

namespace farblock::service {
namespace {

constexpr std::uint64_t kDefaultBlockCount = 128;
constexpr std::uint32_t kDefaultBlockBytes = 4096;
constexpr const char* kDefaultVolumeName = "default";

// The IPv6 wildcard takes IPv4 too, but a kernel may be without IPv6.
const char* every_address() {
  return os::Fd(socket(AF_INET6, SOCK_STREAM | SOCK_CLOEXEC, 0)) ? "[::]" : "0.0.0.0";
}

class TargetDraft {
 public:
  Table table() {
    const auto volume = [this](const Value& value) { return add(read_volume(value)); };
    const auto volume_table = [this](const Value& value, const Table& outer) {
      return add(read_volume_table(value, outer));
    };
    Table own{
        {.key = "listen",
         .form = "ADDRESS",
         .help = "Where to listen; repeatable (tcp://127.0.0.1:7420)",
         .take = [this](const Value& value) { return take_listener(value); },
         .repeated = true},
        {.key = "volume",
         .form = "NAME=SPEC",
         .help = "A volume to serve; repeatable",
         .take = volume,
         .repeated = true,
         .reloaded = true,
         .take_table = volume_table},
        {.key = "key-file",
         .form = "[NAME=]PATH",
         .help = "Let in only the holders of these keys; repeatable",
         .take = [this](const Value& value) { return take_key(value); },
         .repeated = true,
         .reloaded = true},
        {.key = "insecure",
         .help = "Allow ucx over TCP and, with no key, let in everyone who can reach an address",
         .take = store_switch(settings_.access.insecure),
         .reloaded = true}};
    Table all = with_process_settings(std::move(own), settings_.process);
    for (Setting& setting : doca_settings()) {
      setting.group = "As in DOCA's target_rdma";
      setting.reloaded = setting.key != "listen-port";
      all.push_back(std::move(setting));
    }
    return all;
  }

  Result<TargetSettings> load(const Invocation& invocation) {
    FARBLOCK_TRY(take_invocation(table(), invocation, settings_.process));
    const bool has_file = !invocation.config_file.empty();
    FARBLOCK_TRY(finish_listeners());
    if (const Result<> added = add_doca_volume(has_file); !added) {
      return fail(added.error(), "{}", doca_place_);
    }
    FARBLOCK_TRY(finish_volumes());
    return std::move(settings_);
  }

 private:
  Table doca_settings() {
    const auto count = [](const std::string& text) {
      return read_count(text, 1, std::numeric_limits<std::uint32_t>::max());
    };
    const auto of_volume = [this](const Setting::Take& take) {
      return [this, take](const Value& value) {
        doca_place_ = value.place;
        return take(value);
      };
    };
    return {{"listen-port", "N", "Listen on this port of every address: tcp, or rdma with --device",
             [this](const Value& value) -> Result<> {
               const auto port = read_count(value.text, 0, UINT16_MAX);
               FARBLOCK_TRY(port);
               port_ = value;
               return {};
             }},
            {"block-count", "N",
             "Blocks of the RAM volume that is served when there is no --volume (128)",
             of_volume(store(block_count_, count))},
            {"block-size", "SIZE", "That volume's block size (4096)",
             of_volume(store(block_size_bytes_, volume::parse_block_size))},
            {"binary-content", "FILE", "The RAM volume's first content",
             of_volume(store_path(content_))}};
  }

  Result<> take_listener(const Value& value) {
    auto address = address_in(value, value.text);
    FARBLOCK_TRY(address);
    FARBLOCK_TRY(fabric::Address::parse(*address));
    listeners_.push_back(value);
    listeners_.back().text = std::move(*address);
    return {};
  }

  Result<> take_key(const Value& value) {
    const auto key = read_named_key(value);
    FARBLOCK_TRY(key);
    std::vector<NamedKey>& keys = settings_.access.keys;
    const auto same = std::ranges::find(keys, key->key, &NamedKey::key);
    if (same != keys.end() && same->name != key->name) {
      return fail(Errc::kInvalidArgument,
                  "{} and {} are the same key; make another with `farblock keygen PATH`",
                  same->name, key->name);
    }
    if (same == keys.end()) keys.push_back(*key);
    return {};
  }

  Result<> add(Result<VolumeSettings> volume) {
    FARBLOCK_TRY(volume);
    settings_.volumes.push_back(std::move(*volume));
    return {};
  }

  Result<> finish_listeners() {
    if (port_) {
      port_->text = fmt::format("{}://{}:{}", implied_scheme(settings_.process.fabric),
                                every_address(), port_->text);
      listeners_.push_back(*port_);
    }
    for (const Value& listener : listeners_) {
      settings_.listen.push_back(listener.text);
      if (settings_.access.insecure) continue;
      const bool in_file = !listener.file.empty();
      Result<> allowed = refuse_ucx_over_tcp(listener.text, in_file);
      if (allowed && settings_.access.keys.empty()) {
        allowed = refuse_exposed(listener.text, in_file);
      }
      if (!allowed) return fail(allowed.error(), "{}", listener.place);
    }
    if (listeners_.empty()) {
      settings_.listen.push_back(fmt::format("tcp://127.0.0.1:{}", fabric::kDefaultPort));
    }
    return {};
  }

  // A file with no volume means none, so that a reload can remove the last.
  Result<> add_doca_volume(bool has_file) {
    std::vector<VolumeSettings>& volumes = settings_.volumes;
    if (volumes.empty() && (!has_file || !doca_place_.empty())) {
      const std::uint32_t block_bytes = block_size_bytes_.value_or(kDefaultBlockBytes);
      const std::uint64_t size_bytes = block_count_.value_or(kDefaultBlockCount) * block_bytes;
      volumes.push_back({.name = kDefaultVolumeName,
                         .spec = {.size_bytes = size_bytes, .block_size_bytes = block_bytes},
                         .place = "volume"});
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
                    volume.place, volume.name);
      }
    }
    FARBLOCK_TRY(target::check({.keys = access.keys}));
    std::vector<std::string> names;
    for (const VolumeSettings& volume : settings_.volumes) names.push_back(volume.name);
    Result<> checked = target::check(access, names);
    if (checked) return {};
    // Only now look for the volume at fault, for its line: first by its own lists.
    for (const bool alone : {true, false}) {
      for (const VolumeSettings& volume : settings_.volumes) {
        const target::AccessConfig own{access.keys, {{volume.name, volume.rights}}};
        const Result<> one = target::check(alone ? own : access, {&volume.name, 1});
        if (!one) return fail(one.error(), "{}", volume.place);
      }
    }
    return checked;
  }

  TargetSettings settings_;
  std::vector<Value> listeners_;
  std::optional<Value> port_;
  std::optional<std::uint64_t> block_count_;
  std::optional<std::uint32_t> block_size_bytes_;
  std::string content_;
  std::string doca_place_;  ///< Of the last of the three above that was given.
};

}  // namespace

Table target_flags() { return declarations_of(TargetDraft().table()); }

Result<TargetSettings> load_target(const Invocation& invocation) {
  return TargetDraft().load(invocation);
}

}  // namespace farblock::service
