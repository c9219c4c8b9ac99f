// Creates, snapshots, clones and deletes the volumes of a target's pool. docs/pools.md explains
// pools, and disk.h has resize_volume() and list_volumes(), which gives a manager the whole pool.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "farblock/disk.h"
#include "farblock/result.h"

namespace farblock {

struct Progress {
  std::uint64_t done_bytes = 0;
  std::uint64_t total_bytes = 0;  ///< Zero until the target has begun to copy, if it has to.
};

/// Called on the caller's thread once the command has been sent, and then several times a second.
/// Return false to stop waiting: the call fails with kCancelled, and the target goes on.
using ProgressCallback = std::function<bool(const Progress&)>;

// Set the members of these options by name. One that is zero or empty gets the pool's default.

struct CreateOptions {
  /// Whole blocks. A clone has its source's size, unless this is larger.
  std::uint64_t size_bytes = 0;
  /// The volume or snapshot to clone, on the same target. If empty, the volume reads as zeros.
  std::string from{};
  std::uint32_t block_size_bytes = 0;
  bool shared = false;  ///< Several clients may write at once.
  bool direct = false;  ///< The target bypasses its page cache.
  /// Names of the target's keys. If both are empty, the caller's key may write.
  std::vector<std::string> readers{};
  std::vector<std::string> writers{};
  std::vector<std::string> hosts{};  ///< The NQNs of NVMe hosts that need no key.
  std::uint64_t iops = 0;            ///< A limit on the requests of all clients together.
  std::uint64_t bytes_per_second = 0;
  ProgressCallback progress{};
};

struct SnapshotOptions {
  bool direct = false;
  /// If empty, those who may use the source may read the snapshot, and so may the caller.
  std::vector<std::string> readers{};
  std::vector<std::string> hosts{};
  std::uint64_t iops = 0;
  std::uint64_t bytes_per_second = 0;
  ProgressCallback progress{};
};

struct DeleteOptions {
  /// Delete it even if a writer that is not connected now may come back.
  bool force = false;
  ProgressCallback progress{};
};

struct CreatedVolume {
  VolumeInfo volume{};
  std::string nqn{};  ///< Its name for NVMe hosts. Empty if they cannot reach it.
  /// False if it was there already. A snapshot then still holds its earlier moment.
  bool changed = false;
};

struct DeletedVolume {
  bool changed = false;  ///< False if there was no such volume.
};

struct PoolInfo {
  /// Both are empty if the target cannot measure them.
  std::optional<std::uint64_t> used_bytes{};
  std::optional<std::uint64_t> free_bytes{};
  bool may_manage = false;  ///< Whether the key may create, snapshot and delete.
};

// These calls block, and use only the key, the control timeout, the fabric settings and the log of
// `connection`. A command waits for as long as the target reports that it is working on it.
//
// Each address must end in the same /VOLUME. The next one is tried only while no target can have
// begun the command. After kTimedOut, kDisconnected or kCancelled the command may be done, or still
// be running. Repeating it is safe, and waits for the first.
//
// Errors: kUnsupported if the target has no pool, or is too old; kAccessDenied unless the key may
//   manage the pool; kInvalidArgument.

/// Makes the volume that the addresses name, and returns when it is durable and served.
/// Errors: kBusy if a volume of that name differs from this one; kNotFound for `from`; kNoSpace.
Result<CreatedVolume> create_volume(const std::vector<std::string>& addresses,
                                    const CreateOptions& options,
                                    const DiskOptions& connection = {});

/// Makes the read-only volume `name` from the volume that the addresses name, which may be in use.
/// It holds every write that was acknowledged before the call, and none that began after it.
/// Errors: as for create_volume().
Result<CreatedVolume> snapshot_volume(const std::vector<std::string>& addresses,
                                      const std::string& name, const SnapshotOptions& options = {},
                                      const DiskOptions& connection = {});

/// Deletes the volume that the addresses name. Its snapshots and clones stay.
/// Errors: kBusy if it is in use.
Result<DeletedVolume> delete_volume(const std::vector<std::string>& addresses,
                                    const DeleteOptions& options = {},
                                    const DiskOptions& connection = {});

/// Describes the pool of the first target that answers. It needs no volume's name and no right.
/// Errors: kUnsupported; kIo if the target cannot read its pool.
Result<PoolInfo> pool_info(const std::vector<std::string>& addresses,
                           const DiskOptions& connection = {});

}  // namespace farblock
