// What a volume is made of, as users write it, and opening it.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "farblock/result.h"
#include "os/clock.h"
#include "volume/volume.h"

namespace farblock::volume {

enum class Kind : std::uint8_t { kRam, kFile };

struct Spec {
  Kind kind = Kind::kRam;
  /// kFile: the file or block device. kRam: a file that holds its first content, or empty.
  std::string path;
  /// kRam: required. kFile: the size of the file to create if there is none.
  std::optional<std::uint64_t> size_bytes;
  std::uint32_t block_size_bytes = 512;
  bool direct = false;
  bool read_only = false;
  bool shared = false;
  /// How long a file's locks are waited for: a killed target holds them until its I/O has ended.
  Duration lock_timeout = std::chrono::seconds(2);
};

/// Reads `ram:SIZE` or `file:PATH`, then options after commas. Two commas in a row are one comma
/// of the path. Errors: kInvalidArgument, with the right form.
Result<Spec> parse_spec(std::string_view text);

/// A power of two from 512 to 65536, in any form that parse_size() reads.
Result<std::uint32_t> parse_block_size(std::string_view text);

/// In the form that parse_spec() reads.
std::string to_string(const Spec& spec);

/// May block. The volume keeps `log`, for the causes of its failures.
/// Errors: kBusy if another process uses the file; kNotFound; kInvalidArgument.
Result<std::shared_ptr<Volume>> open(const Spec& spec, const LogCallback& log = {});

}  // namespace farblock::volume
