#include "service/config/pool_settings.h"

#include <algorithm>

#include "block/limit_text.h"
#include "service/config/volume_settings.h"
#include "volume/pool/folder/folder_pool.h"

namespace farblock::service {
namespace {

// One declaration serves the flag's options and the table's keys.
void declare_pool_options(SettingTable& table, ConfiguredPool& pool) {
  volume::PoolSettings& defaults = pool.defaults;
  table.text("managers", pool.managers, "KEY");
  table.text("readers", defaults.readers, "KEY");
  table.text("writers", defaults.writers, "KEY");
  table.typed("block-size", defaults.block_size_bytes, "SIZE", "",
              [](const Value& value) { return volume::parse_block_size(value.scalar); });
  table.toggle("direct", defaults.direct);
  table.typed("iops", defaults.limits.iops, "N", "",
              [](const Value& value) { return block::parse_iops(value.scalar); });
  table.typed("bandwidth", defaults.limits.bytes_per_second, "SIZE", "",
              [](const Value& value) { return block::parse_bandwidth(value.scalar); });
  volume::RbdSpec& rbd = pool.spec.rbd;
  const auto read_path = [](const Value& value) { return resolve_path(value, value.text()); };
  table.typed("conf", rbd.conf, "PATH", "", read_path);
  table.text("user", rbd.user, "NAME");
  table.typed("keyring", rbd.keyring, "PATH", "", read_path);
  table.custom("open-timeout", "SECONDS", "", [&rbd](const Value& value) -> Result<> {
    volume::Spec spec{.kind = volume::Kind::kRbd};
    FARBLOCK_TRY(volume::set_option(spec, "open-timeout", value.scalar));
    rbd.open_timeout = spec.rbd.open_timeout;
    return {};
  });
}

// Call it after the options are stored.
Result<> set_pool_source(ConfiguredPool& pool, const Value& value, const std::string& text) {
  const auto source = volume::parse_pool_source(text);
  FARBLOCK_TRY(source);
  pool.spec.kind = source->kind;
  if (source->kind == volume::Kind::kRbd) {
    pool.spec.rbd.pool = source->rbd.pool;
    pool.spec.rbd.name_space = source->rbd.name_space;
    if (!pool.defaults.direct) return {};
    return fail(Errc::kInvalidArgument, "direct is for dir: pools only");
  }
  if (pool.spec.rbd != volume::RbdSpec()) {
    return fail(Errc::kInvalidArgument,
                "conf, user, keyring and open-timeout are for rbd: pools only");
  }
  return assign(pool.spec.path, resolve_path(value, source->path));
}

Result<> store_pool_option(const SettingTable& table, const Value& whole, const std::string& part) {
  const std::size_t equals = part.find('=');
  const std::string name = part.substr(0, equals);
  const Setting* const setting = table.find(name);
  if (setting == nullptr) {
    return fail(Errc::kInvalidArgument,
                "'{}' is not a pool's option; they are {} (join keys with +, and write a comma in "
                "a path as ,,)",
                printable(part), join(texts_of(table.settings(), &Setting::name), ", "));
  }
  Value value{.scalar = true, .location = whole.location, .file = whole.file};
  if (setting->form.empty()) {
    if (equals == std::string::npos) return setting->store(value);
    return fail(Errc::kInvalidArgument, "write {} with no value", name);
  }
  const std::string text = equals == std::string::npos ? "" : part.substr(equals + 1);
  for (std::size_t start = 0; start <= text.size(); start += value.text().size() + 1) {
    const std::size_t end = setting->is_repeated ? text.find('+', start) : std::string::npos;
    value.scalar = text.substr(start, end - start);
    if (value.text().empty()) {
      return fail(Errc::kInvalidArgument, "a value is missing; write {}={}{}", name, setting->form,
                  setting->is_repeated ? "+" + setting->form : "");
    }
    FARBLOCK_TRY(setting->store(value));
  }
  return {};
}

}  // namespace

Result<ConfiguredPool> read_pool(const Value& value) {
  ConfiguredPool pool{.location = value.location};
  SettingTable options;
  declare_pool_options(options, pool);
  const std::vector<std::string> parts = split_at_commas(value.text());
  for (const std::string& part : std::span(parts).subspan(1)) {
    FARBLOCK_TRY(store_pool_option(options, value, part));
  }
  FARBLOCK_TRY(set_pool_source(pool, value, parts.front()));
  return pool;
}

Result<ConfiguredPool> read_pool_table(const Value& table, const SettingTable& outer) {
  ConfiguredPool pool{.location = table.location};
  std::vector<std::string> sources;
  SettingTable keys;
  for (const auto& [kind, form] : {std::pair("dir", "PATH"), std::pair("rbd", "POOL")}) {
    keys.custom(kind, form, "", [&sources, prefix = kind + std::string(":")](const Value& value) {
      sources.push_back(prefix + value.text());
      if (!value.text().starts_with(prefix)) return Result<>();
      return Result<>(fail(Errc::kInvalidArgument, "leave out the '{}'", prefix));
    });
  }
  declare_pool_options(keys, pool);
  FARBLOCK_TRY(keys.store(table.fields, &outer));
  if (sources.size() != 1) {
    return fail(Errc::kInvalidArgument, "{}: give a pool exactly one of dir and rbd",
                table.location);
  }
  const Result<> set = set_pool_source(pool, table, sources.front());
  if (!set) return fail(set.error(), "{}", table.location);
  return pool;
}

Result<> check_pool_keys(const ConfiguredPool& pool, const target::AccessConfig& access) {
  for (const auto* list : {&pool.managers, &pool.defaults.readers, &pool.defaults.writers}) {
    for (const std::string& name : *list) {
      if (std::ranges::count(access.keys, name, &NamedKey::name) != 0) continue;
      return fail(Errc::kInvalidArgument,
                  "{}: the pool lists '{}', but no key has that name; add the key or drop the name",
                  pool.location, printable(name));
    }
  }
  for (const auto& [volume, rights] : access.rights) {
    if (!rights.empty() || !access.has_several_names()) continue;
    return fail(Errc::kInvalidArgument,
                "{}: volume {} lists no readers or writers, so every key of the pool's users could "
                "write it; name the keys that may use it",
                pool.location, printable(volume));
  }
  return {};
}

Result<> check_pool_files(const ConfiguredPool& pool) {
  const std::string name = name_of(pool.spec);
  if (pool.spec.kind == volume::Kind::kRbd) {
    return check_files({.name = name,
                        .spec = {.kind = volume::Kind::kRbd, .rbd = pool.spec.rbd},
                        .location = pool.location});
  }
  const Result<> checked = volume::check_pool_folder(pool.spec.path);
  if (checked) return {};
  return fail(Errc::kIo, "{} {}: {}", pool.location, name, checked.error().message);
}

}  // namespace farblock::service
