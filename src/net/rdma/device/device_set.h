// The devices that a domain or a transport uses, with a protection domain on each.
#pragma once

#include <span>
#include <vector>

#include "net/rdma/device/memory.h"
#include "net/rdma/options.h"

namespace farblock::net::rdma {

/// Thread: any. It never changes.
class DeviceSet {
 public:
  /// Uses the device that `options` names, or else those that reach `near` now or after a bond's
  /// failover, or else all.
  static Result<DeviceSet> open(std::span<const os::IpAddress> near, const Options& options);

  [[nodiscard]] const Options& options() const { return options_; }
  /// At least one.
  [[nodiscard]] std::span<const ProtectionDomain> pds() const { return pds_; }
  /// Errors: kInvalidArgument if that device is not in the set.
  [[nodiscard]] Result<const ProtectionDomain*> pd_for(ibv_context* device) const;

 private:
  Options options_;
  std::vector<ProtectionDomain> pds_;
};

}  // namespace farblock::net::rdma
