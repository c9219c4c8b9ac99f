// The steps that create, snapshot and delete a pool's volumes. They need kFeaturePools.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

#include "block/limits.h"
#include "protocol/native/listing.h"

namespace farblock::protocol {

/// The target sends Step::kProgress at least this often while a command runs.
inline constexpr std::chrono::seconds kProgressInterval{1};

constexpr bool is_pool_command(Step step) {
  return step == Step::kCreate || step == Step::kSnapshot || step == Step::kDelete;
}

/// The answer of a target that has no pool.
Error no_pool();

/// The body of all three requests. Their text has a line for the name, one for the source, and one
/// for each reader, writer and host. A number that is zero was not given.
struct PoolRequestBody {
  static constexpr std::uint32_t kShared = 1;
  static constexpr std::uint32_t kDirect = 2;
  static constexpr std::uint32_t kForce = 4;

  Le64 size_bytes;
  Le64 iops;
  Le64 bytes_per_second;
  Le32 block_size_bytes;
  Le32 flags;
  Le16 readers;
  Le16 writers;
  Le16 hosts;
  Le16 reserved;
};
static_assert(sizeof(PoolRequestBody) == 40);

/// The body of Step::kProgress. Both numbers are zero until the target knows the total.
struct ProgressNotice {
  Le64 done_bytes;
  Le64 total_bytes;
};
static_assert(sizeof(ProgressNotice) == 16);

/// Starts the body of all three replies. The rest of a reply is a Listing.
struct PoolOutcomeBody {
  static constexpr std::uint32_t kChanged = 1;

  Le32 flags;
  Le32 listing_offset_bytes;  ///< In the body. A later version may put more before it.
};
static_assert(sizeof(PoolOutcomeBody) == 8);

struct PoolRequest {
  Step step = Step::kCreate;
  std::string name;    ///< The volume to make or to delete.
  std::string source;  ///< The volume to snapshot or to clone, or empty.
  std::uint64_t size_bytes = 0;
  std::uint32_t block_size_bytes = 0;
  bool shared = false;
  bool direct = false;
  bool force = false;
  block::Limits limits;
  std::vector<std::string> readers;
  std::vector<std::string> writers;
  std::vector<std::string> hosts;

  bool operator==(const PoolRequest&) const = default;

  // Both check that the two names are volumes' names, and that each entry of a list has 1 to
  // kMaxNameBytes bytes and no control character.

  /// Errors: kInvalidArgument, also if it does not fit a message.
  [[nodiscard]] Result<Control> encode() const;
  /// Errors: kProtocol; kInvalidArgument; kUnsupported for an unknown flag.
  static Result<PoolRequest> parse(const Control& request);
};

struct PoolOutcome {
  bool changed = false;  ///< False if an earlier command had done it already.
  Listing listing;       ///< It has details, and the new volume unless the command is a delete.

  [[nodiscard]] Control reply() const;
  /// Errors: kProtocol.
  static Result<PoolOutcome> parse(Control reply);
};

}  // namespace farblock::protocol
