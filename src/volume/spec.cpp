// Reads and writes the text form of a volume, and opens the kind that it names.
#include "volume/spec.h"

#include <algorithm>
#include <bit>
#include <vector>

#include "os/error.h"
#include "os/text/lists.h"
#include "os/text/units.h"
#include "volume/kinds.h"

namespace farblock::volume {
namespace {

constexpr std::string_view kOptions =
    "size=SIZE, block-size=SIZE, direct, read-only, shared, format=raw and id=TEXT";
constexpr std::string_view kRbdOptions =
    "conf=PATH, user=NAME, keyring=PATH, open-timeout=SECONDS, block-size=SIZE, read-only and "
    "shared";

Result<> take_size(Spec& spec, std::string_view text) {
  const auto size = parse_size(text);
  FARBLOCK_TRY(size);
  spec.size_bytes = *size;
  return {};
}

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

Result<> take_timeout(RbdSpec& spec, std::string_view text) {
  const auto timeout = parse_duration(text, false);
  if (!timeout || *timeout > std::chrono::hours(24)) {
    return fail(Errc::kInvalidArgument,
                "'{}' is not a timeout; give seconds, or a time such as 30s, of up to 24h",
                printable(text));
  }
  spec.open_timeout = *timeout;
  return {};
}

// Null if the option is none of those that only an RBD volume has and that take any text.
std::string* rbd_text_of(RbdSpec& spec, std::string_view option) {
  if (option.starts_with("conf=")) return &spec.conf;
  if (option.starts_with("user=")) return &spec.user;
  return option.starts_with("keyring=") ? &spec.keyring : nullptr;
}

Result<> take_rbd_option(Spec& spec, std::string_view option) {
  if (spec.kind != Kind::kRbd) {
    return fail(Errc::kInvalidArgument, "'{}' is for rbd: volumes only", printable(option));
  }
  const std::string_view value = option.substr(option.find('=') + 1);
  if (value.empty()) return fail(Errc::kInvalidArgument, "'{}' needs a value", option);
  std::string* const text = rbd_text_of(spec.rbd, option);
  if (text == nullptr) return take_timeout(spec.rbd, value);
  *text = value;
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

Result<> take_source(Spec& spec, std::string_view text) {
  if (text.starts_with("ram:")) return take_size(spec, text.substr(4));
  if (text.starts_with("rbd:")) return take_image(spec, text.substr(4));
  if (!text.starts_with("file:") || text == "file:") {
    return fail(
        Errc::kInvalidArgument,
        "'{}' is not a volume; write rbd:POOL/IMAGE, ram:SIZE or file:PATH, such as ram:1GiB",
        printable(text));
  }
  spec.kind = Kind::kFile;
  spec.path = text.substr(5);
  return {};
}

Result<> take_option(Spec& spec, std::string_view option) {
  if (spec.kind != Kind::kFile && (option == "direct" || option.starts_with("size="))) {
    return fail(Errc::kInvalidArgument, "'{}' is for file:PATH volumes only", printable(option));
  }
  if (rbd_text_of(spec.rbd, option) != nullptr || option.starts_with("open-timeout=")) {
    return take_rbd_option(spec, option);
  }
  if (option.starts_with("size=")) return take_size(spec, option.substr(5));
  if (spec.kind != Kind::kRbd) {
    if (option.starts_with("format=")) return take_format(spec, option.substr(7));
    if (option.starts_with("id=")) return take_id(spec, option.substr(3));
  }
  if (option.starts_with("block-size=")) {
    const auto size = parse_block_size(option.substr(11));
    FARBLOCK_TRY(size);
    spec.block_size_bytes = *size;
  } else if (option == "direct") {
    spec.direct = true;
  } else if (option == "read-only") {
    spec.read_only = true;
  } else if (option == "shared") {
    spec.shared = true;
  } else {
    return fail(Errc::kInvalidArgument,
                "'{}' is not a volume option; they are {} (write a comma in a path as ,,)",
                printable(option), spec.kind == Kind::kRbd ? kRbdOptions : kOptions);
  }
  return {};
}

}  // namespace

Result<std::uint32_t> parse_block_size(std::string_view text) {
  const auto size = parse_size(text);
  FARBLOCK_TRY(size);
  if (*size < 512 || *size > 65536 || !std::has_single_bit(*size)) {
    return fail(Errc::kInvalidArgument,
                "'{}' is not a block size; give a power of two from 512 to 65536", text);
  }
  return static_cast<std::uint32_t>(*size);
}

Result<Spec> parse_spec(std::string_view text) {
  const std::vector<std::string> parts = split_at_commas(text);
  Spec spec;
  FARBLOCK_TRY(take_source(spec, parts.front()));
  for (const std::string& option : std::span(parts).subspan(1)) {
    FARBLOCK_TRY(take_option(spec, option));
  }
  if (spec.size_bytes && (*spec.size_bytes == 0 || *spec.size_bytes % spec.block_size_bytes != 0)) {
    return fail(Errc::kInvalidArgument,
                "a size of {} bytes is not one or more whole blocks; give a multiple of {}",
                *spec.size_bytes, spec.block_size_bytes);
  }
  return spec;
}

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
