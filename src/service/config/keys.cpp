#include "service/config/keys.h"

#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <filesystem>

#include "fabric/auth/secret.h"
#include "os/error.h"
#include "protocol/native/control.h"

namespace farblock::service {
namespace {

bool contains_key(const std::string& text) { return without_keys(text) != text; }

// Returns the length of the secret that starts `text`, or 0. A secret is at least half of one of
// our keys, or a Ceph key, which is 40 letters of base64.
std::size_t secret_length(std::string_view text) {
  constexpr std::size_t kCephLetters = 40;
  const auto is_base64 = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '+' || letter == '/';
  };
  if (text.size() >= kCephLetters && text.starts_with("AQ") &&
      text.substr(kCephLetters - 2, 2) == "==" &&
      std::ranges::all_of(text.substr(0, kCephLetters - 2), is_base64)) {
    return kCephLetters;
  }
  return farblock::detail::leading_key_digits(text);
}

Result<Key> load_key(const Value& value, const std::string& written) {
  const auto path = resolve_path(value, written);
  FARBLOCK_TRY(path);
  if (contains_key(std::filesystem::path(written).filename()) && access(path->c_str(), F_OK) != 0) {
    return fail(Errc::kInvalidArgument,
                "this looks like a key itself; give the path of the file that holds it");
  }
  return Key::load(*path);
}

}  // namespace

Result<Key> read_key(const Value& value) { return load_key(value, value.text()); }

Result<KeyFile> read_named_key(const Value& value) {
  const std::string text = value.text();
  const std::size_t equals = text.find('=');
  const bool named = equals < text.find('/');
  const std::string path = named ? text.substr(equals + 1) : text;
  if (path.empty()) return fail(Errc::kInvalidArgument, "the path is missing; write NAME=PATH");
  const auto key = load_key(value, path);
  FARBLOCK_TRY(key);
  std::string name = named ? text.substr(0, equals) : std::filesystem::path(path).stem().string();
  // A name is shown in logs and status.
  if (!protocol::is_volume_name(name) || contains_key(name)) {
    return fail(Errc::kInvalidArgument,
                "'{}' cannot name a key; write NAME=PATH, with a word of at most {} bytes",
                printable(name), protocol::kMaxNameBytes);
  }
  KeyFile file{{std::move(name), *key}, resolve_path(value, path).value_or(path)};
  std::error_code unknown;  // The order of the settings decides then.
  file.modified = std::filesystem::last_write_time(file.path, unknown);
  return file;
}

std::vector<target::RotatingKey> find_rotating_keys(std::vector<KeyFile> files) {
  std::ranges::stable_sort(
      files, {}, [](const KeyFile& file) { return std::tie(file.named.name, file.modified); });
  std::vector<target::RotatingKey> rotating;
  for (std::size_t i = 0; i < files.size(); ++i) {
    const std::string& name = files[i].named.name;
    const bool has_newer = i + 1 < files.size() && files[i + 1].named.name == name;
    const bool has_older = i > 0 && files[i - 1].named.name == name;
    if (has_newer || has_older) rotating.push_back({files[i].named, files[i].path, has_newer});
  }
  return rotating;
}

std::string without_keys(std::string_view message) {
  std::string shown;
  while (!message.empty()) {
    const std::size_t secret = secret_length(message);
    shown += secret == 0 ? message.substr(0, 1) : "[hidden: looks like a key]";
    message.remove_prefix(std::max<std::size_t>(secret, 1));
  }
  return shown;
}

}  // namespace farblock::service
