// A domain of the verbs provider: the devices that it uses, with a protection domain on each.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "fabric/provider.h"
#include "fabric/providers/verbs/registration.h"
#include "fabric/providers/verbs/setup/cookie_registry.h"

namespace farblock::fabric::verbs {

/// Thread: any. Only its cookies change after open().
class VerbsDomain final : public ProviderDomain {
 public:
  /// DeviceSet::open() says which devices it uses.
  static Result<std::unique_ptr<ProviderDomain>> open(std::span<const os::IpAddress> near,
                                                      const DomainOptions& options);
  explicit VerbsDomain(DeviceSet devices) : devices_(std::move(devices)) {}

  Result<std::unique_ptr<ProviderWorker>> create_worker() override;
  Result<std::unique_ptr<Registration>> register_memory(std::span<std::byte> memory,
                                                        const RegionOptions& options) override;

  [[nodiscard]] const DomainOptions& options() const { return devices_.options(); }
  [[nodiscard]] CookieRegistry& cookies() const { return cookies_; }
  [[nodiscard]] const DeviceSet& devices() const { return devices_; }
  [[nodiscard]] Result<os::IpAddress> first_address() const;
  /// Returns the address to connect from, if a named device overrules the routing table.
  [[nodiscard]] std::optional<os::IpAddress> source_towards(const os::IpAddress& peer) const;

 private:
  DeviceSet devices_;
  std::vector<os::IpAddress> named_device_addresses_;
  mutable CookieRegistry cookies_;
};

}  // namespace farblock::fabric::verbs
