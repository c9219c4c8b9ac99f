// What a verifying benchmark writes, and what its reads must return.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "farblock/result.h"
#include "os/bytes.h"
#include "os/memory/mapping.h"

namespace farblock::tools {

struct CheckResult {
  std::string mismatch;               ///< Where and how the data is wrong. Empty if it is right.
  std::uint64_t unchecked_bytes = 0;  ///< How much had nothing to be compared with.
};

/// The volume is cut into units, and each request is one whole unit; only the last may be shorter.
/// Nobody else writes the volume, and a write that fails ends the run.
/// Thread: any, but for each unit only one request is in flight at a time.
class Verifier {
 public:
  virtual ~Verifier() = default;

  virtual void fill(std::uint64_t offset_bytes, std::span<std::byte> data) = 0;
  virtual CheckResult check(std::uint64_t offset_bytes, Bytes data) = 0;
};

struct StampOptions {
  std::uint64_t volume_bytes = 0;
  std::uint32_t unit_bytes = 0;
  std::uint64_t seed = 0;
  /// Above every generation of earlier runs, so that their blocks are stale even with this seed.
  std::uint64_t first_generation = 0;
  /// Stamps of earlier runs must have this seed too.
  bool only_this_seed = false;
};

/// Stamps every 512 bytes with their offset, a generation and the seed, and fills the rest from
/// those. A unit that this run wrote must hold its latest write. In any other unit, stamps must be
/// whole and in their place, and the data must be the same at each read.
Result<std::unique_ptr<Verifier>> make_stamp_verifier(const StampOptions& options);

/// Writes `content`, and zeros after its end. Reads must match it as far as it goes.
std::unique_ptr<Verifier> make_content_verifier(os::Mapping content, std::string name);

}  // namespace farblock::tools
