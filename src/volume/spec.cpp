#include "volume/spec.h"

#include <algorithm>
#include <bit>
#include <vector>

#include "block/limit_text.h"
#include "os/error.h"
#include "os/text/lists.h"
#include "volume/kinds.h"

namespace farblock::volume {
namespace {

constexpr std::string_view kOptions =
    "size=SIZE, block-size=SIZE, direct, read-only, shared, iops=COUNT, bandwidth=SIZE, format=raw "
    "and id=TEXT";
constexpr std::string_view kRbdOptions =
    "conf=PATH, user=NAME, keyring=PATH, open-timeout=SECONDS, block-size=SIZE, iops=COUNT, "
    "bandwidth=SIZE, read-only and shared";

Result<> take_image(Spec& spec, std::string_view text) {
  const std::size_t at = text.find('@');
  std::vector<std::string> names(1);
  for (const char letter : text.substr(0, at)) {
    letter == '/' ? void(names.emplace_back()) : names.back().push_back(letter);
  }
  const std::string_view snapshot = at == std::string_view::npos ? "" : text.substr(at + 1);
  if (names.size() < 2 || names.size() > 3 || std::count(names.begin(), names.end(), "") != 0 ||
      text.ends_with('@') || snapshot.find_first_of("@/") != std::string_view::npos) {
    return fail(Errc::kInvalidArgument,
                "'{}' names no image; write rbd:POOL/IMAGE, or in full "
                "rbd:POOL/NAMESPACE/IMAGE@SNAPSHOT",
                printable(text));
  }
  spec.kind = Kind::kRbd;
  spec.rbd.pool = names.front();
  if (names.size() == 3) spec.rbd.name_space = names[1];
  spec.rbd.image = names.back();
  spec.rbd.snapshot = snapshot;
  spec.read_only = !snapshot.empty();
  return {};
}

// Null if the option is none of those that only an RBD volume has and that take any text.
std::string* rbd_text_of(RbdSpec& spec, std::string_view option) {
  if (option.starts_with("conf=")) return &spec.conf;
  if (option.starts_with("user=")) return &spec.user;
  return option.starts_with("keyring=") ? &spec.keyring : nullptr;
}

Result<> take_rbd_option(Spec& spec, std::string_view option, const Scalar& value) {
  if (spec.kind != Kind::kRbd) {
    return fail(Errc::kInvalidArgument, "'{}' is for rbd: volumes only", printable(option));
  }
  if (to_text(value).empty()) return fail(Errc::kInvalidArgument, "'{}' needs a value", option);
  if (std::string* const text = rbd_text_of(spec.rbd, option)) {
    *text = to_text(value);
    return {};
  }
  const auto timeout = to_duration(value, false);
  if (!timeout || *timeout > std::chrono::hours(24)) {
    return fail(Errc::kInvalidArgument,
                "'{}' is not a timeout; give seconds, or a time such as 30s, of up to 24h",
                printable(to_text(value)));
  }
  spec.rbd.open_timeout = *timeout;
  return {};
}

Result<> take_format(Spec& spec, std::string_view format) {
  if (format != "raw") {
    return fail(Errc::kInvalidArgument,
                "'{}' cannot be served; convert the image with `qemu-img convert -O raw`, or write "
                "format=raw if it is a raw disk",
                printable(format));
  }
  spec.raw = true;
  return {};
}

Result<> take_id(Spec& spec, std::string_view id) {
  if (spec.kind != Kind::kFile) {
    return fail(Errc::kInvalidArgument,
                "id= is for file:PATH volumes only; a RAM volume is always new");
  }
  if (id.empty()) return fail(Errc::kInvalidArgument, "'id=' needs a value, such as id=vm-disk-1");
  spec.id = id;
  return {};
}

// Splits "size=1G" or "ram:1G". A part without the separator is a switch.
std::pair<std::string, Scalar> split_part(const std::string& part, char separator) {
  const std::size_t at = part.find(separator);
  if (at == std::string::npos) return {part, true};
  return {part.substr(0, at), part.substr(at + 1)};
}

std::string join_part(const std::string& name, char separator, const Scalar& value) {
  return std::holds_alternative<bool>(value) ? name : name + separator + to_text(value);
}

Result<> take_option(Spec& spec, const std::string& name, const Scalar& value,
                     std::string_view callers_options) {
  const std::string option = join_part(name, '=', value);
  if (spec.kind != Kind::kFile && (option == "direct" || option.starts_with("size="))) {
    return fail(Errc::kInvalidArgument, "'{}' is for file:PATH volumes only", printable(option));
  }
  if (rbd_text_of(spec.rbd, option) != nullptr || option.starts_with("open-timeout=")) {
    return take_rbd_option(spec, option, value);
  }
  if (option.starts_with("size=")) return assign(spec.size_bytes, to_size(value));
  if (option.starts_with("iops=")) return assign(spec.limits.iops, block::parse_iops(value));
  if (option.starts_with("bandwidth=")) {
    return assign(spec.limits.bytes_per_second, block::parse_bandwidth(value));
  }
  if (spec.kind != Kind::kRbd) {
    if (option.starts_with("format=")) return take_format(spec, to_text(value));
    if (option.starts_with("id=")) return take_id(spec, to_text(value));
  }
  if (option.starts_with("block-size=")) {
    FARBLOCK_TRY(assign(spec.block_size_bytes, parse_block_size(value)));
  } else if (option == "direct") {
    spec.direct = true;
  } else if (option == "read-only") {
    spec.read_only = true;
  } else if (option == "shared") {
    spec.shared = true;
  } else {
    return fail(Errc::kInvalidArgument,
                "'{}' is not a volume option; they are {}{}{} (write a comma in a path as ,,)",
                printable(option), callers_options, callers_options.empty() ? "" : ", ",
                spec.kind == Kind::kRbd ? kRbdOptions : kOptions);
  }
  return {};
}

}  // namespace

Result<> set_source(Spec& spec, const std::string& name, const Scalar& value) {
  const std::string source = join_part(name, ':', value);
  if (source.starts_with("ram:")) return assign(spec.size_bytes, to_size(value));
  if (source.starts_with("rbd:")) return take_image(spec, to_text(value));
  if (!source.starts_with("file:") || source == "file:") {
    return fail(
        Errc::kInvalidArgument,
        "'{}' is not a volume; write rbd:POOL/IMAGE, ram:SIZE or file:PATH, such as ram:1GiB",
        printable(source));
  }
  spec.kind = Kind::kFile;
  spec.path = to_text(value);
  return {};
}

Result<> set_option(Spec& spec, const std::string& name, const Scalar& value) {
  return take_option(spec, name, value, "");
}

Result<std::uint32_t> parse_block_size(const Scalar& value) {
  const auto size = to_size(value);
  FARBLOCK_TRY(size);
  if (*size < 512 || *size > 65536 || !std::has_single_bit(*size)) {
    return fail(Errc::kInvalidArgument,
                "'{}' is not a block size; give a power of two from 512 to 65536", to_text(value));
  }
  return static_cast<std::uint32_t>(*size);
}

Result<> check_size(const Spec& spec) {
  if (spec.size_bytes && (*spec.size_bytes == 0 || *spec.size_bytes % spec.block_size_bytes != 0)) {
    return fail(Errc::kInvalidArgument,
                "a size of {} bytes is not one or more whole blocks; give a multiple of {}",
                *spec.size_bytes, spec.block_size_bytes);
  }
  return {};
}

Result<Spec> parse_spec(std::span<const std::string> parts, std::string_view callers_options) {
  Spec spec;
  const auto [source, location] = split_part(parts.front(), ':');
  FARBLOCK_TRY(set_source(spec, source, location));
  for (const std::string& option : parts.subspan(1)) {
    const auto [name, value] = split_part(option, '=');
    FARBLOCK_TRY(take_option(spec, name, value, callers_options));
  }
  FARBLOCK_TRY(check_size(spec));
  return spec;
}

Result<Spec> parse_spec(std::string_view text) { return parse_spec(split_at_commas(text)); }

std::string name_of(const RbdSpec& spec) {
  return fmt::format("rbd:{}/{}{}{}{}{}", spec.pool, spec.name_space,
                     spec.name_space.empty() ? "" : "/", spec.image,
                     spec.snapshot.empty() ? "" : "@", spec.snapshot);
}

std::string to_string(const Spec& spec) {
  std::string text;
  if (spec.kind == Kind::kRam) {
    text = fmt::format("ram:{}", spec.size_bytes.value_or(0));
  } else if (spec.kind == Kind::kRbd) {
    const RbdSpec& rbd = spec.rbd;
    text = escape_commas(name_of(rbd));
    if (!rbd.conf.empty()) text += ",conf=" + escape_commas(rbd.conf);
    if (!rbd.user.empty()) text += ",user=" + escape_commas(rbd.user);
    if (!rbd.keyring.empty()) text += ",keyring=" + escape_commas(rbd.keyring);
    if (rbd.open_timeout != RbdSpec().open_timeout) {
      text += fmt::format(",open-timeout={}", in_seconds(rbd.open_timeout));
    }
  } else {
    text = "file:" + escape_commas(spec.path);
    if (spec.size_bytes) text += fmt::format(",size={}", *spec.size_bytes);
  }
  text += fmt::format(",block-size={}", spec.block_size_bytes);
  if (spec.direct) text += ",direct";
  if (spec.read_only) text += ",read-only";
  if (spec.shared) text += ",shared";
  if (spec.raw) text += ",format=raw";
  if (!spec.id.empty()) text += ",id=" + escape_commas(spec.id);
  if (spec.limits.iops != 0) text += fmt::format(",iops={}", spec.limits.iops);
  if (spec.limits.bytes_per_second != 0) {
    text += fmt::format(",bandwidth={}", spec.limits.bytes_per_second);
  }
  return text;
}

std::string state_path(const std::string& folder, std::uint64_t identity) {
  return fmt::format("{}/volume-{:016x}", folder, identity);
}

Result<std::shared_ptr<Volume>> open(const Spec& spec, const LogCallback& log,
                                     const StateLocation& location) {
  if (spec.kind == Kind::kRbd) return open_rbd(spec, log);
  return spec.kind == Kind::kRam ? open_ram(spec) : open_file(spec, log, location);
}

}  // namespace farblock::volume
