// Reads a volume's name and access lists. volume/spec.h checks its source and options.
#include "service/config/volume_settings.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>

#include "protocol/native/control.h"
#include "service/config/nvme_settings.h"

namespace farblock::service {
namespace {

// A name is the end of an address, and commas separate addresses.
Result<std::string> read_volume_name(const std::string& name) {
  if (protocol::is_volume_name(name) && name.find(',') == std::string::npos) return name;
  return fail(Errc::kInvalidArgument,
              "'{}' cannot name a volume; use 1 to {} bytes, with no slash, comma or control "
              "character",
              printable(name, 64), protocol::kMaxNameBytes);
}

Result<> resolve_paths(const Value& value, volume::Spec& spec) {
  for (std::string* path : {&spec.path, &spec.rbd.conf, &spec.rbd.keyring}) {
    FARBLOCK_TRY(assign(*path, resolve_path(value, *path)));
  }
  return {};
}

Result<> read_key_names(std::string_view list, std::vector<std::string>& into) {
  for (std::size_t start = 0; start <= list.size(); start += into.back().size() + 1) {
    into.emplace_back(list.substr(start, list.find('+', start) - start));
    if (!into.back().empty()) continue;
    return fail(Errc::kInvalidArgument, "a key's name is missing; write writers=alice+bob");
  }
  return {};
}

// Checks the size after each part, so that an error has the line of the part that caused it.
Result<> apply_part(auto set, volume::Spec& spec, const std::string& name, const Value& value) {
  Result<> done = set(spec, name, value.scalar);
  if (done) done = volume::check_size(spec);
  return done ? done : fail(done.error(), "{}", value.location);
}

// With a size, file = "file:vm.img" would serve a new, blank file of that name in place of vm.img.
Result<> refuse_spec_as_path(const Value& value, const std::string& path) {
  if (!is_volume_spec(path)) return {};
  const auto resolved = resolve_path(value, path);
  if (resolved && access(resolved->c_str(), F_OK) == 0) return {};
  return fail(Errc::kInvalidArgument,
              "{}: '{}' is a volume's spec; give the path alone, such as file = \"vm.img\", or "
              "./NAME for a file of that name",
              value.location, printable(path));
}

// Empty lists would look like a closed volume and give an open one.
Result<> refuse_empty_lists(const Value& table, const exports::Rights& rights) {
  for (const Entry& field : table.fields) {
    if (field.name == "hosts" && field.values.empty()) {
      return fail(Errc::kInvalidArgument,
                  "{}: hosts: the list is empty; name a host's NQN, or leave the list out",
                  field.line);
    }
    if (!rights.empty() || (field.name != "readers" && field.name != "writers")) continue;
    return fail(Errc::kInvalidArgument,
                "{}: {}: the volume lists nobody; name a key, or leave the lists out to let every "
                "key in",
                field.line, field.name);
  }
  return {};
}

Result<> check_access(const std::string& path, int mode) {
  if (path.empty() || faccessat(AT_FDCWD, path.c_str(), mode, AT_EACCESS) == 0) return {};
  return fail_errno("cannot use {}", path);
}

Result<> check_spec_files(const volume::Spec& spec) {
  FARBLOCK_TRY(check_access(spec.rbd.conf, R_OK));
  FARBLOCK_TRY(check_access(spec.rbd.keyring, R_OK));
  const bool is_file = spec.kind == volume::Kind::kFile;
  std::error_code ignored;
  if (std::filesystem::is_directory(spec.path, ignored)) {
    return fail(Errc::kInvalidArgument, "{} is a folder; name a file or a device", spec.path);
  }
  if (is_file && spec.size_bytes && !std::filesystem::exists(spec.path, ignored)) {
    return check_access(std::filesystem::path(spec.path).parent_path() / ".", W_OK);
  }
  return check_access(spec.path, is_file && !spec.read_only ? R_OK | W_OK : R_OK);
}

}  // namespace

bool is_volume_spec(std::string_view text) {
  return std::ranges::any_of(volume::kSpecSources, [&](const volume::SpecPart& source) {
    return text.starts_with(fmt::format("{}:", source.name));
  });
}

void SpecKeys::declare(SettingTable& table, std::span<const volume::SpecPart> parts,
                       std::vector<Given>& into) {
  for (const volume::SpecPart& part : parts) {
    if (table.find(part.name) != nullptr) continue;
    table.custom(part.name, part.form, "", [&into, part](const Value& value) {
      const bool* const on = std::get_if<bool>(&value.scalar);
      if (on == nullptr || *on) into.push_back({part.name, value});
      return Result<>();
    });
  }
}

void SpecKeys::declare_sources(SettingTable& table) {
  declare(table, volume::kSpecSources, sources_);
}

void SpecKeys::declare_options(SettingTable& table) {
  declare(table, volume::kSpecOptions, options_);
}

Result<volume::Spec> SpecKeys::build(const Value& table) const {
  if (sources_.size() != 1) {
    return fail(Errc::kInvalidArgument, "{}: give a volume exactly one of ram, file and rbd",
                sources_.empty() ? table.location : sources_.back().value.location);
  }
  volume::Spec spec;
  FARBLOCK_TRY(apply_part(volume::set_source, spec, sources_.front().name, sources_.front().value));
  FARBLOCK_TRY(refuse_spec_as_path(sources_.front().value, spec.path));
  return finish(std::move(spec), table);
}

Result<volume::Spec> SpecKeys::build_on(const Value& spec_text) const {
  auto spec = volume::parse_spec(spec_text.text());
  if (!spec) return fail(spec.error(), "{}", spec_text.location);
  return finish(std::move(*spec), spec_text);
}

Result<volume::Spec> SpecKeys::finish(volume::Spec spec, const Value& whole) const {
  for (const Given& option : options_)
    FARBLOCK_TRY(apply_part(volume::set_option, spec, option.name, option.value));
  const Result<> resolved = resolve_paths(whole, spec);
  if (!resolved) return fail(resolved.error(), "{}", whole.location);
  return spec;
}

Result<VolumeSettings> read_volume(const Value& value) {
  const std::string text = value.text();
  const std::size_t equals = text.find('=');
  if (equals == std::string::npos || text.find(':') < equals) {
    return fail(Errc::kInvalidArgument,
                "'{}' does not start with a name; write NAME=ram:SIZE or NAME=file:PATH",
                printable(text));
  }
  VolumeSettings volume{.name = text.substr(0, equals), .location = value.location};
  FARBLOCK_TRY(read_volume_name(volume.name));
  std::vector<std::string> parts;
  for (const std::string& part : split_at_commas(text.substr(equals + 1))) {
    if (part.starts_with("readers=") || part.starts_with("writers=")) {
      auto& names = part.starts_with("readers") ? volume.rights.readers : volume.rights.writers;
      FARBLOCK_TRY(read_key_names(part.substr(part.find('=') + 1), names));
    } else if (is_nvme_option(part)) {
      FARBLOCK_TRY(read_nvme_option(part, volume.nvme));
    } else {
      parts.push_back(part);
    }
  }
  if (parts.empty()) parts.emplace_back();
  constexpr const char* kOwnOptions = "nqn=NQN, hosts=NQN+NQN, readers=KEY+KEY, writers=KEY+KEY";
  FARBLOCK_TRY(assign(volume.spec, volume::parse_spec(parts, kOwnOptions)));
  FARBLOCK_TRY(resolve_paths(value, volume.spec));
  return volume;
}

Result<VolumeSettings> read_volume_table(const Value& table, const SettingTable& outer) {
  VolumeSettings volume{.location = table.location};
  SpecKeys spec;
  SettingTable settings;
  settings.typed("name", volume.name, "NAME", "",
                 [](const Value& value) { return read_volume_name(value.text()); });
  spec.declare_sources(settings);
  settings.text("readers", volume.rights.readers, "KEY");
  settings.text("writers", volume.rights.writers, "KEY");
  spec.declare_options(settings);
  declare_nvme_keys(settings, volume.nvme);
  FARBLOCK_TRY(settings.store(table.fields, &outer));
  if (volume.name.empty()) {
    return fail(Errc::kInvalidArgument, "{}: it has no name; add name = \"NAME\"", table.location);
  }
  FARBLOCK_TRY(refuse_empty_lists(table, volume.rights));
  FARBLOCK_TRY(assign(volume.spec, spec.build(table)));
  return volume;
}

Result<> check_files(const VolumeSettings& volume) {
  const Result<> checked = check_spec_files(volume.spec);
  if (checked) return {};
  return fail(Errc::kIo, "{} {}: {}", volume.location, volume.name, checked.error().message);
}

}  // namespace farblock::service
