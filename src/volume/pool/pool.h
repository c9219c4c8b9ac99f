// A pool: storage in which volumes are found, made and deleted by name.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "block/limits.h"
#include "volume/copy_destination.h"
#include "volume/spec.h"

namespace farblock::volume {

/// What a pool stores beside a volume's bytes.
struct PoolSettings {
  /// Never zero. It stays for the volume's life, and gives its NQN. It is random, unless another
  /// program has made the volume.
  std::uint64_t id = 0;
  std::uint32_t block_size_bytes = 512;
  bool read_only = false;
  bool shared = false;
  bool direct = false;
  block::Limits limits;
  std::vector<std::string> readers;  ///< Names of keys.
  std::vector<std::string> writers;
  std::vector<std::string> hosts;  ///< The NQNs of NVMe hosts that are let in with no key.
  std::string origin;              ///< The volume of which it is a snapshot or a clone, or empty.
  bool is_snapshot = false;
  /// Which volume `origin` named then: its id, or a configured one's identity. 0 if not known.
  std::uint64_t origin_id = 0;

  bool operator==(const PoolSettings&) const = default;
};

struct PoolEntry {
  std::string name;
  std::uint64_t size_bytes = 0;
  std::optional<std::uint64_t> used_bytes;
  PoolSettings settings;
  bool has_settings = false;  ///< False if another program has made it.
  std::string problem;        ///< If it is not empty, why the volume cannot be served.

  bool operator==(const PoolEntry&) const = default;
};

struct PoolSpace {
  std::uint64_t used_bytes = 0;
  std::uint64_t free_bytes = 0;
};

/// A volume that is being made. Until commit() no scan finds it, and nothing is left of it after
/// its destruction, or after a kill and the pool's next opening.
class Draft : public CopyDestination {
 public:
  /// Makes the volume and its settings durable, and then gives it its name in one step.
  /// Errors: kBusy if something has taken the name; kNoSpace.
  virtual Result<> commit() = 0;
};

/// Thread: any, but one call at a time for each name. Every call blocks.
/// Errors: every call that takes a name fails as check_name() does.
class Pool {
 public:
  virtual ~Pool() = default;

  /// Such as "dir:/srv/volumes".
  [[nodiscard]] virtual std::string name() const = 0;
  /// Does not block. Errors: kInvalidArgument, with the rule, if no volume here can have the name.
  [[nodiscard]] virtual Result<> check_name(const std::string& name) const = 0;

  /// Whether an earlier process has served it from this place. Does not touch the storage.
  [[nodiscard]] virtual bool was_served() const { return false; }
  /// From now on these files are no volumes, under any name that they have in the pool.
  virtual void exclude_files(const std::vector<std::string>& /*paths*/) {}

  /// For a reload: has the next scan() read every volume's settings again. Does not block.
  virtual void expire_cache() {}

  virtual Result<std::vector<PoolEntry>> scan() = 0;
  /// Returns nothing if there is no such volume.
  virtual Result<std::optional<PoolEntry>> find(const std::string& name) = 0;
  virtual Result<PoolSpace> space() = 0;
  /// For volume::open(). Does not block.
  [[nodiscard]] virtual Spec spec_of(const PoolEntry& entry) const = 0;

  /// Begins a blank volume with the entry's name, size and settings.
  virtual Result<std::unique_ptr<Draft>> begin(const PoolEntry& entry) = 0;
  /// Makes the entry from one moment of `source` with the storage's own snapshots, all or nothing.
  /// Returns false, and changes nothing, if the storage cannot do that for this source.
  virtual Result<bool> clone(Volume& /*source*/, const PoolEntry& /*entry*/) { return false; }
  /// The caller must have closed the volume. Errors: kNotFound; kBusy if another process uses it.
  virtual Result<> remove(const std::string& name) = 0;
};

}  // namespace farblock::volume
