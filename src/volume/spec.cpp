// Reads and writes the text form of a volume, and opens the kind that it names.
#include "volume/spec.h"

#include <bit>
#include <vector>

#include "os/error.h"
#include "os/text.h"
#include "os/units.h"
#include "volume/kinds.h"

namespace farblock::volume {
namespace {

constexpr std::string_view kOptions = "size=SIZE, block-size=SIZE, direct, read-only and shared";

Result<> take_size(Spec& spec, std::string_view text) {
  const auto size = parse_size(text);
  FARBLOCK_TRY(size);
  spec.size_bytes = *size;
  return {};
}

Result<> take_source(Spec& spec, std::string_view text) {
  if (text.starts_with("ram:")) return take_size(spec, text.substr(4));
  if (!text.starts_with("file:") || text == "file:") {
    return fail(Errc::kInvalidArgument,
                "'{}' is not a volume; write ram:SIZE or file:PATH, such as ram:1GiB",
                printable(text));
  }
  spec.kind = Kind::kFile;
  spec.path = text.substr(5);
  return {};
}

Result<> take_option(Spec& spec, std::string_view option) {
  if (spec.kind == Kind::kRam && (option == "direct" || option.starts_with("size="))) {
    return fail(Errc::kInvalidArgument, "'{}' is for file:PATH volumes only", printable(option));
  }
  if (option.starts_with("size=")) return take_size(spec, option.substr(5));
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
                printable(option), kOptions);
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

std::string to_string(const Spec& spec) {
  std::string text;
  if (spec.kind == Kind::kRam) {
    text = fmt::format("ram:{}", spec.size_bytes.value_or(0));
  } else {
    text = "file:";
    for (const char letter : spec.path) text.append(letter == ',' ? 2 : 1, letter);
    if (spec.size_bytes) text += fmt::format(",size={}", *spec.size_bytes);
  }
  text += fmt::format(",block-size={}", spec.block_size_bytes);
  if (spec.direct) text += ",direct";
  if (spec.read_only) text += ",read-only";
  if (spec.shared) text += ",shared";
  return text;
}

Result<std::shared_ptr<Volume>> open(const Spec& spec, const LogCallback& log) {
  return spec.kind == Kind::kRam ? open_ram(spec) : open_file(spec, log);
}

}  // namespace farblock::volume
