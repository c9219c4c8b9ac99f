// Registered memory: the caller's regions, and our own message buffers.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "fabric/provider.h"
#include "fabric/providers/verbs/device/device.h"
#include "fabric/providers/verbs/device/handles.h"
#include "os/memory/mapping.h"

namespace farblock::fabric::verbs {

/// One device as one domain uses it. An lkey or rkey is valid only within its protection domain.
struct ProtectionDomain {
  static Result<ProtectionDomain> open(Device& device, std::size_t index);

  Device* device = nullptr;
  Owned<ibv_pd> handle;
  std::size_t index = 0;  ///< Its position in its VerbsDomain.
  /// A protection domain with no region in it, for peers that are not yet authenticated. Null if
  /// the device obeys a queue pair's access flags, which then keep such peers out.
  std::unique_ptr<ProtectionDomain> isolated;
};

/// Returns "cannot `action` with DEVICE: CAUSE" for a call that pins about `size_bytes` and failed
/// with errno `number`. If the locked-memory limit is the cause, it says so and gives the remedy.
Error pinning_error(std::string_view action, const Device& device, std::size_t size_bytes,
                    int number);

class PinnedBuffer {
 public:
  /// `access` is a set of ibv_access_flags.
  static Result<PinnedBuffer> create(const ProtectionDomain& pd, std::size_t size_bytes,
                                     int access);

  [[nodiscard]] std::byte* data() const { return memory_.data(); }
  [[nodiscard]] ibv_sge range(std::size_t offset_bytes, std::uint32_t size_bytes) const {
    return {reinterpret_cast<std::uintptr_t>(data() + offset_bytes), size_bytes, region_->lkey};
  }

 private:
  os::Mapping memory_;
  Owned<ibv_mr> region_;
};

/// A region, registered once with each device of its domain. If the kernel will not pin it, it is
/// registered with none: it is then not usable_locally, and the core moves its bytes in frames.
class VerbsRegistration final : public Registration {
 public:
  struct MrKeys {
    std::uint32_t lkey = 0;
    std::uint32_t rkey = 0;
  };

  static Result<std::unique_ptr<Registration>> create(std::span<const ProtectionDomain> pds,
                                                      std::span<std::byte> memory,
                                                      const RegionOptions& options,
                                                      bool relaxed_ordering);
  VerbsRegistration(std::span<std::byte> memory, Access access);
  ~VerbsRegistration() override;

  static const VerbsRegistration& of(const Slice& slice) {
    return static_cast<const VerbsRegistration&>(*registration_of(slice));
  }

  bool revoke() override;
  /// Returns null unless the region is usable_locally.
  std::unique_ptr<Export> export_on(const ProtectionDomain& pd);

  [[nodiscard]] MrKeys mr_keys(const ProtectionDomain& pd) const { return mr_keys_[pd.index]; }
  [[nodiscard]] Access access() const { return access_; }

 private:
  struct MemoryRegions;

  std::span<std::byte> memory_;
  Access access_;
  bool on_demand_ = false;
  std::vector<MrKeys> mr_keys_;
  std::shared_ptr<MemoryRegions> mrs_;
  std::atomic<std::size_t> iwarp_exports_{0};
};

}  // namespace farblock::fabric::verbs
