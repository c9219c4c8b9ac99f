// A volume's specification as users write it, and opening the volume that it describes.
#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "block/limits.h"
#include "farblock/result.h"
#include "os/clock.h"
#include "os/text/scalar.h"
#include "volume/volume.h"

namespace farblock::volume {

enum class Kind : std::uint8_t { kRam, kFile, kRbd };

struct RbdSpec {
  std::string pool;
  std::string name_space;  ///< Empty: the default one.
  std::string image;
  std::string snapshot;  ///< Empty: the image itself. A snapshot is read-only.
  // Where one of these is empty, Ceph's own default holds, with CEPH_CONF and CEPH_ARGS.
  std::string conf;
  std::string user;  ///< With or without "client.".
  std::string keyring;
  Duration open_timeout = std::chrono::seconds(10);

  bool operator==(const RbdSpec&) const = default;
};

struct Spec {
  Kind kind = Kind::kRam;
  /// kFile: the file or block device. kRam: a file that holds its initial content, or empty.
  std::string path;
  /// kRam: required. kFile: the size of the file to create if there is none.
  std::optional<std::uint64_t> size_bytes;
  std::uint32_t block_size_bytes = 512;
  bool direct = false;
  bool read_only = false;
  bool shared = false;
  /// kRam, kFile: its content is a raw disk, even if it looks like an image of another format.
  bool raw = false;
  /// kFile: if not empty, the user's id for the volume, which replaces the detected identity.
  std::string id;
  /// How long a file's locks are waited for: a killed target holds them until its I/O has ended.
  Duration lock_timeout = std::chrono::seconds(2);
  RbdSpec rbd;
  block::Limits limits;  ///< For whoever serves the volume: open() ignores them.

  bool operator==(const Spec&) const = default;
};

/// Reads `ram:SIZE`, `file:PATH` or `rbd:POOL[/NAMESPACE]/IMAGE[@SNAPSHOT]`, then options after
/// commas: size=, block-size=, direct, read-only, shared, format=raw, id=, iops=, bandwidth=; for
/// rbd, conf=, user=, keyring= and open-timeout=SECONDS. Two commas in a row are one of a path.
/// Errors: kInvalidArgument, with the right form.
Result<Spec> parse_spec(std::string_view text);
/// The same for a text that is already split at its commas. `parts` must not be empty.
/// An error that lists the options starts with `callers_options`, which the caller has taken out.
Result<Spec> parse_spec(std::span<const std::string> parts, std::string_view callers_options = "");

struct SpecPart {
  const char* name;
  const char* form;  ///< Stands for its value in messages. Empty for a switch.
};
inline constexpr auto kSpecSources =
    std::to_array<SpecPart>({{"ram", "SIZE"}, {"file", "PATH"}, {"rbd", "POOL/IMAGE"}});
inline constexpr auto kSpecOptions = std::to_array<SpecPart>({{"size", "SIZE"},
                                                              {"block-size", "SIZE"},
                                                              {"direct", ""},
                                                              {"read-only", ""},
                                                              {"shared", ""},
                                                              {"format", "FORMAT"},
                                                              {"id", "TEXT"},
                                                              {"iops", "COUNT"},
                                                              {"bandwidth", "SIZE"},
                                                              {"conf", "PATH"},
                                                              {"user", "NAME"},
                                                              {"keyring", "PATH"},
                                                              {"open-timeout", "SECONDS"}});

// The steps of parse_spec(), for parts with typed values. A switch has the value `true`.
Result<> set_source(Spec& spec, const std::string& name, const Scalar& value);
Result<> set_option(Spec& spec, const std::string& name, const Scalar& value);
Result<> check_size(const Spec& spec);

/// A power of two from 512 to 65536, in any form that parse_size() reads.
Result<std::uint32_t> parse_block_size(const Scalar& value);

/// In the form that parse_spec() reads.
std::string to_string(const Spec& spec);

/// Where a file volume's record is kept from one process to the next.
struct StateLocation {
  std::string state_folder;   ///< If empty there is no record, and a restore is not detected.
  std::string name;           ///< The volume's.
  std::uint64_t pool_id = 0;  ///< PoolSettings::id, for a pool's volume.
};

/// The file in `folder` in which a target keeps the claim of the volume with this identity.
std::string state_path(const std::string& folder, std::uint64_t identity);

/// Whether a file or a device has been served from the spec's path. Does not touch that path.
bool was_served(const Spec& spec, const StateLocation& location);

/// May block, for an RBD image until its timeout. The volume keeps `log`, for the causes of its
/// failures. Errors: kBusy if another process uses the file; kNotFound; kInvalidArgument;
/// kUnsupported for an image that is not raw; kNoSpace if a RAM volume does not fit; kTimedOut if a
/// cluster does not answer, which may be worth another try.
Result<std::shared_ptr<Volume>> open(const Spec& spec, const LogCallback& log = {},
                                     const StateLocation& location = {});

}  // namespace farblock::volume
