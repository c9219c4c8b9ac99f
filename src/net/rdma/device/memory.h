// Protection domains, and memory that is pinned in them.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

#include "net/rdma/device/device.h"
#include "net/rdma/device/handles.h"
#include "os/memory/mapping.h"

namespace farblock::net::rdma {

/// One device as one domain uses it. An lkey or rkey is valid only within its protection domain.
struct ProtectionDomain {
  static Result<ProtectionDomain> open(Device& device, std::size_t index);
  /// The same, but `isolated` stays null.
  static Result<ProtectionDomain> open_single(Device& device, std::size_t index);

  Device* device = nullptr;
  Owned<ibv_pd> handle;
  std::size_t index = 0;  ///< Its position in its DeviceSet.
  /// A protection domain with no region in it, for peers that are not yet authenticated. Null if
  /// the device obeys a queue pair's access flags, which then keep such peers out.
  std::unique_ptr<ProtectionDomain> isolated;
};

/// Returns "cannot `action` with DEVICE: CAUSE" for a call that pins about `size_bytes` and failed
/// with errno `number`. If the locked-memory limit is the cause, it says so and gives the remedy.
Error pinning_error(std::string_view action, const Device& device, std::size_t size_bytes,
                    int number);

/// Errors: kNoResources if the device cannot take that much in one region.
Result<> check_region_size(const Device& device, std::size_t size_bytes);

/// `access` is a set of ibv_access_flags. Errors: as check_region_size() and pinning_error().
Result<Owned<ibv_mr>> pin(const ProtectionDomain& pd, std::span<std::byte> memory, unsigned access);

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

}  // namespace farblock::net::rdma
