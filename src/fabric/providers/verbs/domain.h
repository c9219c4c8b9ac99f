// A domain of the verbs provider: the devices that it uses, with a protection domain on each.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "fabric/provider.h"
#include "fabric/providers/verbs/device/memory.h"
#include "fabric/providers/verbs/setup/cookie_registry.h"

namespace farblock::fabric::verbs {

/// Thread: any. Only its cookies change after open().
class VerbsDomain final : public ProviderDomain {
 public:
  /// Uses the device that `options` names, or else those that reach `near` now or after a bond's
  /// failover, or else all.
  static Result<std::unique_ptr<ProviderDomain>> open(std::span<const os::IpAddress> near,
                                                      const DomainOptions& options);
  explicit VerbsDomain(DomainOptions options) : options_(std::move(options)) {}

  Result<std::unique_ptr<ProviderWorker>> create_worker() override;
  Result<std::unique_ptr<Registration>> register_memory(std::span<std::byte> memory,
                                                        const RegionOptions& options) override;

  [[nodiscard]] const DomainOptions& options() const { return options_; }
  [[nodiscard]] CookieRegistry& cookies() const { return cookies_; }
  [[nodiscard]] bool has_several_devices() const { return pds_.size() > 1; }
  /// Errors: kInvalidArgument if the domain does not use that device.
  [[nodiscard]] Result<const ProtectionDomain*> pd_for(ibv_context* device) const;
  [[nodiscard]] Result<os::IpAddress> first_address() const;
  /// Returns the address to connect from, if a named device overrules the routing table.
  [[nodiscard]] std::optional<os::IpAddress> source_towards(const os::IpAddress& peer) const;

 private:
  DomainOptions options_;
  std::vector<ProtectionDomain> pds_;
  std::vector<os::IpAddress> named_device_addresses_;
  mutable CookieRegistry cookies_;
};

}  // namespace farblock::fabric::verbs
