// The caller's regions, as they are registered with the devices.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "fabric/provider.h"
#include "fabric/providers/verbs/common.h"

namespace farblock::fabric::verbs {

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
  [[nodiscard]] std::uint64_t address() const {
    return reinterpret_cast<std::uintptr_t>(memory_.data());
  }
  [[nodiscard]] Access access() const { return access_; }

 private:
  struct MemoryRegions;

  std::span<std::byte> memory_;
  Access access_;
  bool on_demand_ = false;
  bool takes_atomics_ = false;
  std::vector<MrKeys> mr_keys_;
  std::shared_ptr<MemoryRegions> mrs_;
  std::atomic<std::size_t> iwarp_exports_{0};
};

}  // namespace farblock::fabric::verbs
