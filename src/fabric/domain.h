// What a domain's workers share: the provider, and the regions that peers may ask for.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

#include "fabric/connection_ref.h"
#include "fabric/dax.h"
#include "fabric/provider.h"
#include "os/mapping.h"

namespace farblock::fabric::detail {

/// Thread: any.
class RegionState : public RegionHead {
 public:
  ~RegionState();

  /// Around each access that the core makes for a peer. False once the region is withdrawn.
  [[nodiscard]] bool enter() {
    if ((gate_.fetch_add(1, std::memory_order_acquire) & kWithdrawn) == 0) return true;
    leave();
    return false;
  }
  void leave() { gate_.fetch_sub(1, std::memory_order_release); }
  [[nodiscard]] bool withdrawn() const {
    return (gate_.load(std::memory_order_relaxed) & kWithdrawn) != 0;
  }

  /// Records that `holder` has the key, and exports the region on its link if that can be done.
  /// False if the region is withdrawn.
  bool add_holder(const ConnectionRef& holder, Link& link, std::unique_ptr<Export>& exported);
  void remove_holder(const ConnectionRef& holder);

  /// See Region::withdraw.
  bool withdraw();

  std::shared_ptr<DomainState> domain;
  std::span<std::byte> bytes;
  RemoteRegion remote;
  os::Fd file;
  std::uint64_t file_offset_bytes = 0;
  os::Mapping mapping;  ///< If the domain made the memory.
  /// Linux reports a failed sync only once, so the region remembers it, and syncs take turns.
  std::mutex sync_mutex;
  std::optional<Error> sync_failure;
  std::optional<std::unique_ptr<DaxMapping>> dax;  ///< Looked for at the first sync.

 private:
  static constexpr std::uint32_t kWithdrawn = 1U << 31;

  std::atomic<std::uint32_t> gate_{0};  // kWithdrawn, and the number of accesses in progress.
  std::mutex mutex_;
  std::vector<ConnectionRef> holders_;
  bool revoked_ = false;
};

inline const RegionState* region_of(const Slice& slice) {
  return static_cast<const RegionState*>(slice.region);
}

/// Thread: any.
class DomainState {
 public:
  void add(const std::shared_ptr<RegionState>& region);
  void remove(std::uint64_t id);
  /// Null unless both parts of the key are right.
  std::shared_ptr<RegionState> find(const RemoteRegion::Key& key);

  /// Whether reads and writes of this domain may use `slice`.
  [[nodiscard]] bool has_registered(const Slice& slice) const {
    const RegionState* region = region_of(slice);
    return region != nullptr && region->domain.get() == this && !region->withdrawn() &&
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

 private:
  std::mutex mutex_;
  std::unordered_map<std::uint64_t, std::weak_ptr<RegionState>> regions_;
};

}  // namespace farblock::fabric::detail
