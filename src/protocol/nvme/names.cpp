#include "protocol/nvme/names.h"

#include <algorithm>
#include <charconv>

#include "os/error.h"

namespace farblock::nvme {
namespace {

constexpr std::string_view kUuidNqnPrefix = "nqn.2014-08.org.nvmexpress:uuid:";

// In `form`, '9' stands for a decimal digit and 'x' for a hexadecimal one.
bool has_form(std::string_view text, std::string_view form) {
  return std::ranges::equal(text, form, [](char letter, char wanted) {
    if (wanted != '9' && wanted != 'x') return letter == wanted;
    const std::string_view digits = wanted == '9' ? "0123456789" : "0123456789abcdefABCDEF";
    return digits.find(letter) != std::string_view::npos;
  });
}

bool has_date_and_domain(std::string_view nqn) {
  constexpr std::string_view kStart = "nqn.9999-99.";
  if (nqn.size() <= kStart.size() || !has_form(nqn.substr(0, kStart.size()), kStart)) return false;
  const std::string_view month = nqn.substr(9, 2);
  return month >= "01" && month <= "12" && nqn[kStart.size()] != ':';
}

}  // namespace

Result<> check_host_nqn(std::string_view nqn) {
  if (nqn.empty()) return fail(Errc::kInvalidArgument, "an NQN cannot be empty");
  if (nqn.size() > kMaxNqnBytes) {
    return fail(Errc::kInvalidArgument, "an NQN has at most {} bytes, and this one has {}",
                kMaxNqnBytes, nqn.size());
  }
  if (std::ranges::any_of(nqn, [](unsigned char byte) { return byte <= ' ' || byte == 0x7f; })) {
    return fail(Errc::kInvalidArgument, "an NQN cannot contain a space or a control character");
  }
  return {};
}

Result<> check_subsystem_nqn(std::string_view nqn) {
  FARBLOCK_TRY(check_host_nqn(nqn));
  // Linux takes the name in a list of options that commas separate.
  if (std::ranges::any_of(nqn, [](unsigned char byte) { return byte == ',' || byte > 0x7f; })) {
    return fail(Errc::kInvalidArgument, "a volume's NQN must be ASCII, with no comma");
  }
  if (!has_date_and_domain(nqn)) {
    return fail(Errc::kInvalidArgument,
                "an NQN has a year, a month and a reversed domain name, as in "
                "nqn.2026-01.com.example:disk1");
  }
  if (nqn == kDiscoveryNqn) {
    return fail(Errc::kInvalidArgument, "this NQN is reserved for discovery; choose another");
  }
  if (nqn.starts_with(kUuidNqnPrefix) &&
      !has_form(nqn.substr(kUuidNqnPrefix.size()), "xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx")) {
    return fail(Errc::kInvalidArgument, "a UUID, as uuidgen prints it, must follow {}",
                kUuidNqnPrefix);
  }
  return {};
}

std::string to_string(const Uuid& uuid) {
  std::string text;
  for (std::size_t i = 0; i < uuid.size(); ++i) {
    if (i == 4 || i == 6 || i == 8 || i == 10) text += '-';
    text += fmt::format("{:02x}", uuid[i]);
  }
  return text;
}

Uuid uuid_of(std::uint64_t identity) {
  // A UUID of version 8, whose layout is free: the identity's halves around a constant.
  Uuid uuid = {0, 0, 0, 0, 0xfa, 0x4b, 0x81, 0x0c, 0x9d, 0x15, 0x6b, 0x01};
  for (std::size_t i = 0; i < 4; ++i) {
    uuid[i] = static_cast<std::uint8_t>(identity >> (56 - 8 * i));
    uuid[12 + i] = static_cast<std::uint8_t>(identity >> (24 - 8 * i));
  }
  return uuid;
}

std::string nqn_of(const Uuid& uuid) { return std::string(kUuidNqnPrefix) + to_string(uuid); }

std::string default_nqn(std::uint64_t identity) { return nqn_of(uuid_of(identity)); }

std::optional<std::uint64_t> identity_in(std::string_view nqn) {
  constexpr std::size_t kHalfDigits = 8;
  if (nqn.size() < kUuidNqnPrefix.size() + 2 * kHalfDigits) return std::nullopt;
  const std::string digits = std::string(nqn.substr(kUuidNqnPrefix.size(), kHalfDigits))
                                 .append(nqn.substr(nqn.size() - kHalfDigits));
  std::uint64_t identity = 0;
  std::from_chars(digits.data(), digits.data() + digits.size(), identity, 16);
  return default_nqn(identity) == nqn ? std::optional(identity) : std::nullopt;
}

std::string serial_of(std::uint64_t identity) { return fmt::format("{:016x}", identity); }

}  // namespace farblock::nvme
