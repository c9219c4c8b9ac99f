// Keeps the volumes that a target offers in step with what its pool's storage holds.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "target/pool/on_demand_volumes.h"
#include "target/pool/pool_policy.h"

namespace farblock::target {

/// Several threads may read the storage at once. For each name, the reading that began last counts.
/// Thread: any. A call blocks, and is not for the control thread, unless it says otherwise.
class PoolCatalog {
 public:
  /// For the report of a reload.
  struct Summary {
    std::vector<std::string> names;    ///< Sorted.
    std::vector<std::string> edited;   ///< Whose settings have changed since the last summary.
    std::vector<std::string> damaged;  ///< One line for each volume with unusable settings.
  };

  PoolCatalog(std::shared_ptr<volume::Pool> pool, LogCallback log)
      : pool_(std::move(pool)), log_(std::move(log)) {}

  /// Nothing is offered before this, nor after it was given null.
  void offer_to(OnDemandVolumes* volumes);
  /// Applies it to the volumes that are known, without reading the storage.
  void set_policy(PoolPolicy policy);

  Result<> scan();
  /// Returns the volume as it is stored, without the pool's defaults. The name must be valid.
  Result<std::optional<volume::PoolEntry>> look_up(const std::string& name);
  Result<> measure();
  /// Keeps a reading that began earlier from offering the volume again.
  void note_deleted(const std::string& name);
  Summary take_summary();

  // These three do not block.
  [[nodiscard]] std::shared_ptr<const PoolPolicy> policy() const;
  [[nodiscard]] std::optional<volume::PoolSpace> space() const;
  /// Why the storage could not be read at the last try, or empty.
  [[nodiscard]] std::string problem() const;

 private:
  struct Known {
    volume::PoolEntry stored;  // With its last good settings, if it has a problem.
    volume::PoolEntry offered;
    bool is_damaged = false;
    bool is_edited = false;
    std::uint64_t reading = 0;
  };
  using KnownMap = std::map<std::string, Known>;

  std::uint64_t begin_reading();
  void note_outcome(const Result<>& outcome);

  // The caller of these holds `mutex_`.
  void end_reading(std::uint64_t reading);
  /// Returns null if a later reading has seen the name.
  Known* store(volume::PoolEntry entry, std::uint64_t reading);
  KnownMap::iterator forget(KnownMap::iterator known, std::uint64_t reading);
  void release_id(const Known& known);
  void pass_on_ids();
  /// Returns whether `offered` has changed.
  bool update_offer(Known& known, const PoolPolicy& policy);
  void offer_changed();

  const std::shared_ptr<volume::Pool> pool_;
  const LogCallback log_;

  std::mutex mutex_;  // Never held while the storage is read.
  OnDemandVolumes* volumes_ = nullptr;
  KnownMap known_;
  std::unordered_map<std::uint64_t, std::string> name_of_id_;
  std::uint64_t last_reading_ = 0;
  std::set<std::uint64_t> readings_;             // Those that have not ended.
  std::map<std::string, std::uint64_t> absent_;  // Since which reading, while an older one runs.

  mutable std::mutex facts_mutex_;
  std::shared_ptr<const PoolPolicy> policy_ = std::make_shared<PoolPolicy>();
  std::optional<volume::PoolSpace> space_;
  std::string problem_;
};

}  // namespace farblock::target
