// Both forms of a volume become the text that volume::parse_spec() judges.
#include "service/config/volume_settings.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>

#include "os/text/lists.h"
#include "protocol/native/control.h"

namespace farblock::service {
namespace {

// A name ends an address, and addresses are listed with commas.
Result<std::string> read_volume_name(const std::string& name) {
  if (protocol::is_volume_name(name) && name.find(',') == std::string::npos) return name;
  return fail(Errc::kInvalidArgument,
              "'{}' cannot name a volume; use 1 to {} bytes, with no slash, comma or control "
              "character",
              printable(name, 64), protocol::kMaxNameBytes);
}

Result<volume::Spec> spec_of(std::vector<std::string> parts) {
  for (std::string& part : parts) part = escape_commas(part);
  return volume::parse_spec(join(parts, ","));
}

Result<> resolve_paths(const Value& value, volume::Spec& spec) {
  for (std::string* path : {&spec.path, &spec.rbd.conf, &spec.rbd.keyring}) {
    auto resolved = path_in(value, *path);
    FARBLOCK_TRY(resolved);
    *path = std::move(*resolved);
  }
  return {};
}

Result<> take_names(std::string_view list, std::vector<std::string>& into) {
  for (std::size_t start = 0; start <= list.size(); start += into.back().size() + 1) {
    into.emplace_back(list.substr(start, list.find('+', start) - start));
    if (!into.back().empty()) continue;
    return fail(Errc::kInvalidArgument, "a key's name is missing; write writers=alice+bob");
  }
  return {};
}

/// A [[volume]] table while it is read.
struct VolumeDraft {
  struct Part {
    std::string text;
    std::string place;
  };

  VolumeSettings settings;
  std::vector<Part> sources;
  std::vector<Part> options;

  Table table() {
    Table keys{{"name", "NAME", "", store(settings.name, read_volume_name)},
               source("ram", "SIZE"),
               source("file", "PATH"),
               source("rbd", "POOL/IMAGE"),
               names("readers", settings.rights.readers),
               names("writers", settings.rights.writers)};
    for (const auto& [key, form] : {std::pair{"size", "SIZE"},
                                    {"block-size", "SIZE"},
                                    {"direct", ""},
                                    {"read-only", ""},
                                    {"shared", ""},
                                    {"format", "FORMAT"},
                                    {"id", "TEXT"},
                                    {"conf", "PATH"},
                                    {"user", "NAME"},
                                    {"keyring", "PATH"},
                                    {"open-timeout", "SECONDS"}}) {
      keys.push_back(option(key, form));
    }
    return keys;
  }

  Setting source(const std::string& key, const char* form) {
    return {key, form, "", [this, key](const Value& value) {
              sources.push_back({key + ":" + value.text, value.place});
              return Result<>();
            }};
  }

  Setting option(const std::string& key, const char* form) {
    return {key, form, "", [this, key](const Value& value) {
              if (value.type == Value::Type::kText) {
                options.push_back({key + "=" + value.text, value.place});
              } else if (value.text == "true") {
                options.push_back({key, value.place});
              }
              return Result<>();
            }};
  }

  static Setting names(const char* key, std::vector<std::string>& into) {
    const auto take = [&into](const Value& value) {
      into.push_back(value.text);
      return Result<>();
    };
    return {.key = key, .form = "KEY", .take = take, .repeated = true};
  }

  // One part more at a time, so that an error has the line of the part that brought it.
  Result<> make_spec() {
    if (sources.size() != 1) {
      return fail(Errc::kInvalidArgument, "{}: give a volume exactly one of ram, file and rbd",
                  sources.empty() ? settings.place : sources.back().place);
    }
    options.insert(options.begin(), sources.front());
    std::vector<std::string> parts;
    for (const Part& part : options) {
      parts.push_back(part.text);
      auto spec = spec_of(parts);
      if (!spec) return fail(spec.error(), "{}", part.place);
      settings.spec = std::move(*spec);
    }
    return {};
  }
};

// Empty lists would look like a closed volume and give an open one.
Result<> refuse_empty_lists(const Value& table, const exports::Rights& rights) {
  if (!rights.readers.empty() || !rights.writers.empty()) return {};
  for (const Entry& field : table.fields) {
    if (field.key != "readers" && field.key != "writers") continue;
    return fail(Errc::kInvalidArgument,
                "{}: {}: the volume lists nobody; name a key, or leave the lists out to let every "
                "key in",
                field.line, field.key);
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

Result<VolumeSettings> read_volume(const Value& value) {
  const std::string& text = value.text;
  const std::size_t equals = text.find('=');
  if (equals == std::string::npos || text.find(':') < equals) {
    return fail(Errc::kInvalidArgument,
                "'{}' does not start with a name; write NAME=ram:SIZE or NAME=file:PATH",
                printable(text));
  }
  VolumeSettings volume{.name = text.substr(0, equals), .place = value.place};
  FARBLOCK_TRY(read_volume_name(volume.name));
  std::vector<std::string> parts;
  for (const std::string& part : split_at_commas(text.substr(equals + 1))) {
    if (part.starts_with("readers=") || part.starts_with("writers=")) {
      exports::Rights& rights = volume.rights;
      FARBLOCK_TRY(take_names(part.substr(part.find('=') + 1),
                              part.starts_with("readers") ? rights.readers : rights.writers));
    } else {
      parts.push_back(part);
    }
  }
  auto spec = spec_of(parts);
  FARBLOCK_TRY(spec);
  volume.spec = std::move(*spec);
  FARBLOCK_TRY(resolve_paths(value, volume.spec));
  return volume;
}

Result<VolumeSettings> read_volume_table(const Value& table, const Table& outer) {
  VolumeDraft draft{.settings = {.place = table.place}};
  FARBLOCK_TRY(take_all(draft.table(), table.fields, outer));
  if (draft.settings.name.empty()) {
    return fail(Errc::kInvalidArgument, "{}: it has no name; add name = \"NAME\"", table.place);
  }
  FARBLOCK_TRY(refuse_empty_lists(table, draft.settings.rights));
  FARBLOCK_TRY(draft.make_spec());
  if (const Result<> resolved = resolve_paths(table, draft.settings.spec); !resolved) {
    return fail(resolved.error(), "{}", table.place);
  }
  return std::move(draft.settings);
}

Result<> check_files(const VolumeSettings& volume) {
  const Result<> checked = check_spec_files(volume.spec);
  if (checked) return {};
  return fail(Errc::kIo, "{} {}: {}", volume.place, volume.name, checked.error().message);
}

}  // namespace farblock::service
