// Loads keys, and judges listeners that have none.
#include "service/config/keys.h"

#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <filesystem>

#include "fabric/auth/secret.h"
#include "fabric/setup/address.h"
#include "fabric/setup/providers.h"
#include "os/socket/socket.h"
#include "protocol/native/control.h"

namespace farblock::service {
namespace {

bool holds_key(const std::string& text) { return without_keys(text) != text; }

// How many of the first letters look like a secret: half of our key or more, or one of Ceph's,
// which is 40 letters of base64.
std::size_t secret_letters(std::string_view text) {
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
  const auto path = path_in(value, written);
  FARBLOCK_TRY(path);
  if (holds_key(std::filesystem::path(written).filename()) && access(path->c_str(), F_OK) != 0) {
    return fail(Errc::kInvalidArgument,
                "this looks like a key itself; give the path of the file that holds it");
  }
  return Key::load(*path);
}

}  // namespace

Setting::Take store_key(std::optional<Key>& into) {
  return [&into](const Value& value) {
    return store(into, [&](const std::string& path) { return load_key(value, path); })(value);
  };
}

Result<NamedKey> read_named_key(const Value& value) {
  const std::size_t equals = value.text.find('=');
  const bool named = equals < value.text.find('/');
  const std::string path = named ? value.text.substr(equals + 1) : value.text;
  if (path.empty()) return fail(Errc::kInvalidArgument, "the path is missing; write NAME=PATH");
  const auto key = load_key(value, path);
  FARBLOCK_TRY(key);
  std::string name =
      named ? value.text.substr(0, equals) : std::filesystem::path(path).stem().string();
  // A name is shown in logs and status.
  if (!protocol::is_volume_name(name) || holds_key(name)) {
    return fail(Errc::kInvalidArgument,
                "'{}' cannot name a key; write NAME=PATH, with a word of at most {} bytes",
                printable(name), protocol::kMaxNameBytes);
  }
  return NamedKey{std::move(name), *key};
}

Result<bool> is_exposed(const std::string& address) {
  const auto parsed = fabric::Address::parse(address);
  FARBLOCK_TRY(parsed);
  const fabric::Capabilities provider = fabric::capabilities_of(parsed->scheme);
  if (parsed->host.empty()) return !provider.uses_socket_path;
  if (provider.loopback_is_wildcard) return true;
  const auto local = os::is_loopback_only(parsed->host);
  FARBLOCK_TRY(local);
  return !*local;
}

Result<> refuse_exposed(const std::string& address, bool in_file) {
  const auto exposed = is_exposed(address);
  FARBLOCK_TRY(exposed);
  if (!*exposed) return {};
  return fail(Errc::kInvalidArgument,
              "other machines can reach {}, and there is no key; make one with `farblock keygen "
              "PATH` and add {}, or let everyone in with {}",
              address, in_file ? "key-file = \"PATH\"" : "--key-file PATH",
              in_file ? "insecure = true (--insecure)" : "--insecure");
}

void log_protection(const std::vector<std::string>& addresses, bool keyed,
                    const LogCallback& sink) {
  std::vector<std::string> seen;
  for (const std::string& text : addresses) {
    if (!keyed && is_exposed(text).value_or(false)) {
      log(sink, LogLevel::kWarning, "there is no key: whoever can reach {} gets in", text);
    }
    const std::string scheme = fabric::Address::parse(text).value_or(fabric::Address{}).scheme;
    if (std::ranges::count(seen, scheme) != 0) continue;
    seen.push_back(scheme);
    const fabric::Capabilities provider = fabric::capabilities_of(scheme);
    if (provider.encrypts && keyed) {
      log(sink, LogLevel::kInfo, "{} is authenticated, and encrypted with TLS 1.3", scheme);
    } else if (provider.uses_device) {
      log(sink, LogLevel::kInfo, "{} {} does not encrypt{}", scheme,
          keyed ? "authenticates but" : "has no key to authenticate with, and",
          provider.trusts_network ? ", and it trusts its network" : "");
    }
  }
}

std::string without_keys(std::string_view message) {
  std::string shown;
  while (!message.empty()) {
    const std::size_t secret = secret_letters(message);
    shown += secret == 0 ? message.substr(0, 1) : "[hidden: looks like a key]";
    message.remove_prefix(std::max<std::size_t>(secret, 1));
  }
  return shown;
}

}  // namespace farblock::service
