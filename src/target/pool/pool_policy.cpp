#include "target/pool/pool_policy.h"

#include <algorithm>
#include <limits>
#include <tuple>

#include "os/error.h"
#include "os/text/lists.h"
#include "protocol/nvme/names.h"

namespace farblock::target {
namespace {

using CommandKind = PoolCommand::Kind;
using NameList = std::vector<std::string>;

constexpr std::uint64_t kMaxPoolVolumeBytes = std::numeric_limits<std::int64_t>::max();

NameList sorted_once(NameList names) {
  std::erase(names, "");
  std::ranges::sort(names);
  names.erase(std::unique(names.begin(), names.end()), names.end());
  return names;
}

NameList united(NameList names, const NameList& more) {
  names.insert(names.end(), more.begin(), more.end());
  return sorted_once(std::move(names));
}

bool names_a_key(const PoolCommand& command) {
  return !command.readers.empty() || !command.writers.empty();
}

Result<> check_command_form(const PoolCommand& command) {
  const bool is_snapshot = command.kind == CommandKind::kSnapshot;
  if (is_snapshot && (command.size_bytes || command.shared || !command.writers.empty())) {
    return fail(Errc::kInvalidArgument,
                "a snapshot is read-only and has its source's size, so it takes no size, no "
                "writers and no 'shared'");
  }
  if (command.source.empty() && (is_snapshot || !command.size_bytes)) {
    return fail(Errc::kInvalidArgument, "give {}a volume to copy",
                is_snapshot ? "" : "its size, or ");
  }
  if (command.source == command.name) {
    return fail(Errc::kInvalidArgument, "a copy needs another name than its source");
  }
  if (command.block_size_bytes) {
    FARBLOCK_TRY(volume::parse_block_size(std::int64_t{*command.block_size_bytes}));
  }
  if (command.size_bytes > kMaxPoolVolumeBytes) {
    return fail(Errc::kInvalidArgument, "a volume must be smaller than 8 EiB");
  }
  return {};
}

std::string describe_origin(const std::string& origin, bool is_snapshot) {
  if (origin.empty()) return "a volume that began blank";
  return fmt::format("a {} of {}", is_snapshot ? "snapshot" : "clone", printable(origin));
}

std::string describe_names(const NameList& names) {
  return names.empty() ? "nobody" : printable(join(sorted_once(names), "+"));
}

}  // namespace

bool PoolPolicy::is_manager(const std::string& key_name) const {
  return key_names.empty() || std::ranges::count(config.managers, key_name) != 0;
}

Result<> PoolPolicy::check(const PoolCommand& command) const {
  if (!is_manager(command.key_name)) {
    return fail(Errc::kAccessDenied,
                "the key {} may not manage the pool; use a key that the pool names in managers",
                printable(command.key_name));
  }
  if (command.kind == CommandKind::kDelete) return {};
  FARBLOCK_TRY(check_command_form(command));
  for (const NameList* list : {&command.readers, &command.writers}) {
    for (const std::string& name : *list) {
      if (key_names.contains(name)) continue;
      return fail(Errc::kInvalidArgument, "the target has no key named '{}'; {}", printable(name),
                  key_names.empty() ? "it has no keys, so name no readers or writers"
                                    : "add the key to it, or drop the name");
    }
  }
  for (const std::string& host : command.hosts) {
    if (host.starts_with("nqn.") && nvme::check_host_nqn(host)) continue;
    return fail(Errc::kInvalidArgument,
                "'{}' is not a host's NQN; give the name that `nvme show-hostnqn` prints on that "
                "host",
                printable(host));
  }
  if (!command.hosts.empty() && !key_names.empty() && !insecure) {
    return fail(Errc::kInvalidArgument,
                "its hosts would get in with no key, and anyone can give a host's NQN; give each "
                "host its secrets with `farblock nvme-secrets`, or run the target with --insecure");
  }
  return {};
}

Result<volume::PoolEntry> PoolPolicy::plan(const PoolCommand& command,
                                           const std::optional<Source>& source) const {
  const volume::PoolSettings& defaults = config.defaults;
  const auto given_or = [](std::uint64_t given, std::uint64_t other) {
    return given != 0 ? given : other;
  };
  const bool is_snapshot = command.kind == CommandKind::kSnapshot;
  volume::PoolSettings settings{
      .block_size_bytes = command.block_size_bytes.value_or(source ? source->block_size_bytes
                                                                   : defaults.block_size_bytes),
      .read_only = is_snapshot,
      .shared = command.shared,
      .direct = command.direct || defaults.direct,
      .limits = {given_or(command.limits.iops, defaults.limits.iops),
                 given_or(command.limits.bytes_per_second, defaults.limits.bytes_per_second)},
      .readers = sorted_once(command.readers),
      .writers = sorted_once(command.writers),
      .hosts = sorted_once(command.hosts),
      .origin = command.source,
      .is_snapshot = is_snapshot,
      .origin_id = source ? source->id : 0};
  const bool keeps_users = is_snapshot && !names_a_key(command);
  if (source && keeps_users) {
    settings.readers =
        united(united(source->rights.readers, source->rights.writers), {command.key_name});
  } else if (!is_snapshot) {
    if (command.readers.empty()) settings.readers = sorted_once(defaults.readers);
    if (command.writers.empty()) settings.writers = sorted_once(defaults.writers);
    if (!names_a_key(command)) settings.writers = united(settings.writers, {command.key_name});
  }
  // With no keys, a list of hosts keeps the others out. With keys it lets more in, so there it
  // passes on only together with the source's keys.
  if (source && command.hosts.empty() && (key_names.empty() || keeps_users)) {
    settings.hosts = sorted_once(source->hosts);
  }
  const std::uint64_t least_bytes = source ? source->size_bytes : 0;
  const std::uint64_t size_bytes =
      command.size_bytes.value_or(round_up(least_bytes, settings.block_size_bytes));
  FARBLOCK_TRY(volume::check_size(
      {.size_bytes = size_bytes, .block_size_bytes = settings.block_size_bytes}));
  if (size_bytes < least_bytes) {
    return fail(Errc::kInvalidArgument,
                "a clone cannot be smaller than its source; give {} bytes or more, or no size",
                least_bytes);
  }
  return volume::PoolEntry{.name = command.name,
                           .size_bytes = size_bytes,
                           .settings = std::move(settings),
                           .has_settings = true};
}

volume::PoolSettings PoolPolicy::settings_of(const volume::PoolEntry& stored) const {
  volume::PoolSettings settings = stored.settings;
  if (!stored.has_settings) {
    settings.block_size_bytes = config.defaults.block_size_bytes;
    settings.direct = config.defaults.direct;
    settings.limits = config.defaults.limits;
    settings.readers = config.defaults.readers;
    settings.writers = config.defaults.writers;
  }
  // The volume may be from before the target had keys.
  if (!key_names.empty() && !insecure) settings.hosts.clear();
  return settings;
}

Result<> check_repeat(const PoolCommand& command, const volume::PoolEntry& stored,
                      std::optional<std::uint64_t> source_id) {
  // After `snapshot`, which is given the source's address, "it" would read as the source.
  const auto exists = [&](const std::string& how) {
    return fail(Errc::kBusy, "volume {} exists already, and {}; delete {}, or choose another name",
                stored.name, how, stored.name);
  };
  if (!stored.problem.empty()) return exists(stored.problem);
  if (!stored.has_settings) return exists("another program has made it");
  const volume::PoolSettings& has = stored.settings;
  const bool is_snapshot = command.kind == CommandKind::kSnapshot;
  if (has.origin != command.source || has.is_snapshot != is_snapshot) {
    return exists(fmt::format("it is {}, not {}", describe_origin(has.origin, has.is_snapshot),
                              describe_origin(command.source, is_snapshot)));
  }
  if (source_id && *source_id != has.origin_id) {
    return exists(fmt::format("it is a {} of an earlier volume named {}, not of the present one",
                              is_snapshot ? "snapshot" : "clone", printable(has.origin)));
  }
  std::vector<std::string> differences;
  const auto compare = [&](const char* what, bool is_given, const auto& is, const auto& asked) {
    if (!is_given || is == asked) return;
    differences.push_back(fmt::format("{} {}, not {}", what, is, asked));
  };
  compare("its size in bytes is", command.size_bytes.has_value(), stored.size_bytes,
          command.size_bytes.value_or(0));
  compare("its block size is", command.block_size_bytes.has_value(), has.block_size_bytes,
          command.block_size_bytes.value_or(0));
  compare("'shared' is", true, has.shared, command.shared);
  compare("'direct' is", command.direct, has.direct, command.direct);
  const block::Limits& limits = command.limits;
  compare("its iops limit is", limits.iops != 0, has.limits.iops, limits.iops);
  compare("its bandwidth limit is", limits.bytes_per_second != 0, has.limits.bytes_per_second,
          limits.bytes_per_second);
  const auto compare_lists = [&](const char* what, bool is_given, const NameList& is,
                                 const NameList& asked) {
    if (!is_given || sorted_once(is) == sorted_once(asked)) return;
    differences.push_back(
        fmt::format("its {} are {}, not {}", what, describe_names(is), describe_names(asked)));
  };
  compare_lists("readers", !command.readers.empty(), has.readers, command.readers);
  compare_lists("writers", !command.writers.empty(), has.writers, command.writers);
  compare_lists("hosts", !command.hosts.empty(), has.hosts, command.hosts);
  const NameList& own_list = is_snapshot ? has.readers : has.writers;
  if (!names_a_key(command) && !command.key_name.empty() &&
      std::ranges::count(own_list, command.key_name) == 0) {
    compare_lists(is_snapshot ? "readers" : "writers", true, own_list, {command.key_name});
  }
  if (differences.empty()) return {};
  return exists(join(differences, ", and "));
}

bool is_same_request(const PoolCommand& one, const PoolCommand& other) {
  const auto effect = [](const PoolCommand& command) {
    const bool lists_own_key = command.kind != CommandKind::kDelete && !names_a_key(command);
    return std::tuple(command.kind, command.name, command.source, command.size_bytes,
                      command.block_size_bytes, command.shared, command.direct, command.limits,
                      sorted_once(command.readers), sorted_once(command.writers),
                      sorted_once(command.hosts), command.force,
                      lists_own_key ? command.key_name : "");
  };
  return effect(one) == effect(other);
}

const char* verb_of(const PoolCommand& command) {
  if (command.kind == CommandKind::kDelete) return "delete";
  return command.kind == CommandKind::kCreate ? "create" : "snapshot";
}

}  // namespace farblock::target
