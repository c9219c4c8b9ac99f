// The state behind a Domain and its Regions, which all of the domain's workers share.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

#include "fabric/core/connection_ref.h"
#include "fabric/memory/dax.h"
#include "fabric/memory/region_handle.h"
#include "fabric/provider.h"
#include "os/memory/mapping.h"
#include "os/process/fork.h"

namespace farblock::fabric::detail {

/// Thread: any.
class RegionState {
 public:
  RegionState(std::shared_ptr<DomainState> of, std::span<std::byte> memory);
  ~RegionState();

  /// Call it before any use. Uses are then counted separately for each buffer of this size.
  void divide_into_buffers(std::size_t stride_bytes);
  /// Whether an unfinished operation of ours borrows a slice of it.
  [[nodiscard]] bool is_in_use() const;

  /// Whether its Region is gone and the memory is the caller's, who may have freed it.
  [[nodiscard]] bool is_abandoned() const { return handle.dropped && mapping.data() == nullptr; }

  /// Brackets each access that the core makes for a peer. False once the region is withdrawn.
  [[nodiscard]] bool enter(Shard shard) {
    // This counts and then reads the flag, and withdraw() sets the flag and then reads the counts.
    // All four are sequentially consistent, so at least one of the two sees the other.
    ++accesses_in(shard);
    if (!withdrawn()) return true;
    leave(shard);
    return false;
  }
  void leave(Shard shard) { accesses_in(shard).fetch_sub(1, std::memory_order_release); }
  [[nodiscard]] bool withdrawn() const { return withdrawn_; }

  /// Records that `holder`'s peer has the rkey, and exports the region on its link if possible.
  /// Returns false if the region is withdrawn.
  bool add_holder(const ConnectionRef& holder, Link& link, std::unique_ptr<Export>& exported);
  void remove_holder(const ConnectionRef& holder);

  /// See Region::withdraw.
  bool withdraw();
  /// Called when the Region is destroyed.
  static void drop(const std::shared_ptr<RegionState>& region);
  /// After drop(): whether the domain must still keep it.
  [[nodiscard]] bool has_work_left();

  RegionHandle& handle = RegionHandle::acquire();
  std::shared_ptr<DomainState> domain;
  std::span<std::byte> bytes;
  RemoteRegion remote;
  os::Fd file;
  std::uint64_t file_offset_bytes = 0;
  os::Mapping mapping;  ///< If the domain made the memory.
  /// Linux reports a failed sync only once, so the region remembers it, and syncs take turns.
  std::mutex sync_mutex;
  std::optional<Error> sync_failure;
  std::optional<std::unique_ptr<DaxMapping>> dax;  ///< Opened at the first sync.
  std::optional<os::ForkHook> fork_hook;

 private:
  std::atomic<std::uint32_t>& accesses_in(Shard shard) {
    return shards_[static_cast<std::size_t>(shard)].accesses;
  }
  [[nodiscard]] bool is_being_accessed() const;
  [[nodiscard]] bool may_revoke() const;

  std::vector<ShardCounts> shards_;
  std::vector<UseCount> buffer_counts_;
  std::atomic<bool> withdrawn_{false};
  std::mutex mutex_;
  std::vector<ConnectionRef> holders_;
  TimePoint withdrawn_at_;
  bool revoking_ = false;
  bool revoked_ = false;
};

/// Null for an empty Region.
inline RegionState* state_of(const std::shared_ptr<RegionHead>& head) {
  return head ? static_cast<RegionHandle&>(*head).state : nullptr;
}

/// Thread: any.
class DomainState {
 public:
  ~DomainState() {
    if (process.inherited()) os::leave_to_parent(provider);
  }

  /// Makes a new region's rkey. It includes a checksum, so has_issued() needs no record of it.
  [[nodiscard]] RemoteRegion::Key issue_rkey() const;
  [[nodiscard]] bool has_issued(const RemoteRegion::Key& rkey) const;

  void add(const std::shared_ptr<RegionState>& region);
  void remove(std::uint64_t id);
  /// Null unless both the id and the secret are right.
  std::shared_ptr<RegionState> find(const RemoteRegion::Key& rkey);

  /// Keeps a dropped region until free_dropped_regions() finds that it has no work left.
  void keep_dropped(std::shared_ptr<RegionState> region);
  /// Takes no lock if there is none.
  void free_dropped_regions();

  /// How many shards each region has: kCallersShard, and at least one for each processor.
  static std::size_t shard_count();
  /// Returns the shard in which the worker counts its uses of regions. Workers share a shard only
  /// while the domain has more workers than shards.
  Shard add_worker(WorkerState& worker);
  void remove_worker(WorkerState& worker);
  /// Tells each worker that memory in use may have been freed, and waits until those that other
  /// threads are polling have noticed.
  void report_abandoned_memory();

  /// Whether reads and writes of this domain may use `slice`.
  [[nodiscard]] bool has_registered(const Slice& slice) const {
    const RegionHandle* region = handle_of(slice);
    return region != nullptr && region->domain.load(std::memory_order_relaxed) == this &&
           within(reinterpret_cast<std::uintptr_t>(slice.data) -
                      reinterpret_cast<std::uintptr_t>(region->bytes.data()),
                  slice.size_bytes, region->bytes.size());
  }

  /// Whether the provider's own reads and writes may use all of `slices`.
  [[nodiscard]] bool reaches(std::span<const Slice> slices) const {
    for (const Slice& slice : slices) {
      if (slice.size_bytes == 0) continue;
      if (!has_registered(slice) || !registration_of(slice)->usable_locally) return false;
    }
    return true;
  }

  std::string scheme;
  std::unique_ptr<ProviderDomain> provider;
  std::uint64_t instance = 0;
  LogCallback log;
  /// One of its regions has been another process's file, whose pages can go missing.
  std::atomic<bool> has_guarded_memory{false};
  /// Whether a withdrawal gives peers time to drop an rkey whose use would break their links.
  bool waits_for_peers = true;
  const os::ProcessMark process{};

 private:
  std::mutex mutex_;
  std::unordered_map<std::uint64_t, std::weak_ptr<RegionState>> regions_;
  std::vector<std::shared_ptr<RegionState>> dropped_;
  std::atomic<bool> has_dropped_{false};
  std::mutex workers_mutex_;
  std::vector<WorkerState*> workers_;
  std::vector<std::uint32_t> workers_in_shard_ = std::vector<std::uint32_t>(shard_count());
};

}  // namespace farblock::fabric::detail
