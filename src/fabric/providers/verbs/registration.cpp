#include "fabric/providers/verbs/registration.h"

#include <algorithm>
#include <mutex>
#include <string>

#include "fabric/memory/atomic_word.h"
#include "fabric/providers/counted_export.h"
#include "fabric/providers/verbs/on_demand.h"
#include "fabric/providers/verbs/wire.h"
#include "os/error.h"
#include "os/memory/mapping_check.h"
#include "os/text/units.h"
#include "os/thread/thread.h"

namespace farblock::fabric::verbs {
namespace {

/// Unpinning more than this takes long enough to stall a worker.
constexpr std::size_t kQuickUnpinBytes = 64 * kMiB;
/// A region's withdrawal waits for at most one such step.
constexpr std::size_t kPrefetchStepBytes = 8 * kMiB;

bool is_read_only(Bytes memory) { return !os::is_accessible(memory, os::Protection::kReadWrite); }

/// Even with relaxed ordering, the completion of a message shows that the writes before it are
/// visible; see ibv_reg_mr(3). A device or a kernel that lacks it ignores the flag.
unsigned access_flags(Access access, bool relaxed_ordering) {
  return IBV_ACCESS_LOCAL_WRITE | (allows(access, Access::kRead) ? IBV_ACCESS_REMOTE_READ : 0) |
         (allows(access, Access::kWrite) ? IBV_ACCESS_REMOTE_WRITE : 0) |
         (relaxed_ordering ? IBV_ACCESS_RELAXED_ORDERING : 0);
}

bool all_have_global_atomics(std::span<const ProtectionDomain> pds) {
  return std::ranges::all_of(pds, [](const auto& pd) { return pd.device->has_global_atomics(); });
}

/// Whether the devices do the region's atomics. Otherwise the owner's CPU does them all.
bool suits_device_atomics(std::span<const ProtectionDomain> pds, Bytes memory, Access access,
                          bool relaxed_ordering, bool reclaimable) {
  const auto is_able = [&](const ProtectionDomain& pd) {
    const Device& device = *pd.device;
    return device.has_atomics() &&
           (!reclaimable || !device.pages_on_demand() || device.has_atomics_on_demand());
  };
  // With relaxed ordering, the release of a lock could pass the writes that the lock guards.
  return access == Access::kReadWrite && !relaxed_ordering && is_word_aligned(memory.data()) &&
         std::ranges::all_of(pds, is_able) && (pds.size() == 1 || all_have_global_atomics(pds));
}

Owned<ibv_mr> try_to_register(const ProtectionDomain& pd, std::span<std::byte> memory,
                              unsigned flags) {
  return Owned<ibv_mr>(ibv_reg_mr(pd.handle.get(), memory.data(), memory.size(), flags));
}

/// Returns null if the device cannot page this memory on demand.
Owned<ibv_mr> register_on_demand(const ProtectionDomain& pd, std::span<std::byte> memory,
                                 unsigned flags, bool huge_pages) {
  if (!pd.device->pages_on_demand() || is_read_only(memory)) return nullptr;
  flags |= IBV_ACCESS_ON_DEMAND;
  if (huge_pages) {
    if (auto region = try_to_register(pd, memory, flags | IBV_ACCESS_HUGETLB)) return region;
  }
  return try_to_register(pd, memory, flags);
}

/// Returns null if the kernel will not pin this kind of memory.
Result<Owned<ibv_mr>> register_pinned(const ProtectionDomain& pd, std::span<std::byte> memory,
                                      const RegionOptions& options, unsigned flags) {
  const Device& device = *pd.device;
  if (!options.may_pin) {
    return fail(Errc::kUnsupported, "{} cannot page this memory on demand", device.name());
  }
  FARBLOCK_TRY(check_region_size(device, memory.size()));
  if (auto region = try_to_register(pd, memory, flags)) return region;
  int number = errno;
  if (number == EFAULT && is_read_only(memory)) {
    if (allows(options.access, Access::kWrite)) {
      return fail(Errc::kInvalidArgument, "cannot let peers write to memory that is read-only");
    }
    flags &= ~unsigned{IBV_ACCESS_LOCAL_WRITE};
    if (auto region = try_to_register(pd, memory, flags)) return region;
    number = errno;
  }
  if (number == EFAULT || number == EOPNOTSUPP) return Owned<ibv_mr>();
  return fail(pinning_error(fmt::format("register {}", format_size(memory.size())), device,
                            memory.size(), number));
}

}  // namespace

/// Shared with the threads that unpin a large region, and that prefetch one.
struct VerbsRegistration::MemoryRegions {
  void prefetch_all(std::size_t index, std::span<std::byte> rest, bool huge_pages) {
    while (!rest.empty() && !releasing) {
      const std::span<std::byte> step = rest.first(std::min(rest.size(), kPrefetchStepBytes));
      rest = rest.subspan(step.size());
      const std::lock_guard lock(mutex);
      // Huge pages are set aside for their file already, so mapping them all takes no memory.
      if (released || !prefetch(*regions[index], step, huge_pages)) return;
    }
  }

  void release() {
    releasing = true;
    const std::lock_guard lock(mutex);
    regions.clear();
    released = true;
  }

  std::mutex mutex;
  std::vector<Owned<ibv_mr>> regions;
  std::atomic<bool> releasing{false};
  std::atomic<bool> released{false};
};

VerbsRegistration::VerbsRegistration(std::span<std::byte> memory, Access access)
    : memory_(memory), access_(access), mrs_(std::make_shared<MemoryRegions>()) {
  usable_locally = false;
}

VerbsRegistration::~VerbsRegistration() { mrs_->release(); }

Result<std::unique_ptr<Registration>> VerbsRegistration::create(
    std::span<const ProtectionDomain> pds, std::span<std::byte> memory,
    const RegionOptions& options, bool relaxed_ordering) {
  auto made = std::make_unique<VerbsRegistration>(memory, options.access);
  std::vector<Owned<ibv_mr>> regions;
  std::vector<std::size_t> paged_on_demand;
  const bool huge_pages = has_huge_pages(options.fd);
  // Memory with a descriptor is a guest's or a file's, whose pages someone may want to reclaim.
  const bool reclaimable = options.fd >= 0 || !options.may_pin;
  const bool atomics =
      suits_device_atomics(pds, memory, options.access, relaxed_ordering, reclaimable);
  const unsigned flags =
      access_flags(options.access, relaxed_ordering) | (atomics ? IBV_ACCESS_REMOTE_ATOMIC : 0);
  for (const ProtectionDomain& pd : pds) {
    Result<Owned<ibv_mr>> region =
        reclaimable ? register_on_demand(pd, memory, flags, huge_pages) : nullptr;
    if (*region != nullptr) {
      paged_on_demand.push_back(regions.size());
    } else {
      region = register_pinned(pd, memory, options, flags);
    }
    FARBLOCK_TRY(region);
    if (*region == nullptr) return made;
    made->mr_keys_.push_back({(*region)->lkey, (*region)->rkey});
    regions.push_back(std::move(*region));
  }
  made->mrs_->regions = std::move(regions);
  made->usable_locally = true;
  made->revoke_breaks_links = true;
  made->bypasses_page_tables = options.fd >= 0;
  made->takes_atomics_ = atomics;
  made->needs_device_atomics = atomics && !all_have_global_atomics(pds);
  made->on_demand_ = !paged_on_demand.empty();
  if (!made->on_demand_ || !(huge_pages || may_prefetch(options.fd))) return made;
  for (const std::size_t index : paged_on_demand) {
    // Without it the first accesses are only slower.
    static_cast<void>(os::run_in_background([mrs = made->mrs_, index, memory, huge_pages] {
      mrs->prefetch_all(index, memory, huge_pages);
    }));
  }
  return made;
}

bool VerbsRegistration::revoke() {
  if (!mrs_->releasing.exchange(true)) {
    const bool quick = !usable_locally || (!on_demand_ && memory_.size() <= kQuickUnpinBytes);
    if (quick || !os::run_in_background([mrs = mrs_] { mrs->release(); })) mrs_->release();
  }
  return mrs_->released && iwarp_exports_ == 0;
}

std::unique_ptr<Export> VerbsRegistration::export_on(const ProtectionDomain& pd) {
  if (!usable_locally) return nullptr;
  // Soft-iWARP goes on placing a segment into a region that was deregistered meanwhile. So on iWARP
  // a region is safe only when each peer has dropped its rkey, or its link has drained.
  auto exported = pd.device->is_iwarp() ? std::make_unique<CountedExport>(iwarp_exports_)
                                        : std::make_unique<Export>();
  const PackedRkey rkey{address(), mr_keys(pd).rkey,
                        takes_atomics_ ? PackedRkey::kTakesAtomics : 0};
  exported->rkey.assign(bytes_of(rkey).begin(), bytes_of(rkey).end());
  return exported;
}

}  // namespace farblock::fabric::verbs
