// Listening for RDMA connections.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "net/rdma/cm/cm_id.h"
#include "net/rdma/device/device_set.h"
#include "net/rdma/epoll_registration.h"
#include "os/rate_limiter.h"

namespace farblock::net::rdma {

/// Follows its address to another device of the set. Thread: the one that waits on its epoll set.
class CmListener {
 public:
  /// Takes a connect request. If it rejects it, it returns the reason, for the log.
  using Admit = std::function<Result<>(CmEvent request)>;

  /// Borrows the first two arguments. `scheme` is for messages.
  CmListener(const DeviceSet& devices, const os::Epoll& epoll, std::string scheme,
             const os::IpAddress& address, Admit admit);
  Result<> start();

  /// With the port that was chosen, if 0 was asked for.
  [[nodiscard]] const os::IpAddress& address() const { return address_; }

 private:
  /// The kernel reports a bond's failover only if the hardware address changes, and may do so
  /// before it has moved the IP address to the other device. So a listener also checks
  /// periodically.
  static constexpr Duration kAddressCheckPeriod = std::chrono::milliseconds(500);

  [[nodiscard]] std::string name() const;
  Result<> listen();
  void listen_again();
  void check_address();
  void take_event();

  const DeviceSet& devices_;
  const std::string scheme_;
  const Admit admit_;
  os::IpAddress address_;
  std::optional<CmId> id_;  // Empty while it cannot listen.
  std::string problem_;     // The last reason for that which was logged.
  os::RateLimiter refusals_{20, std::chrono::seconds(10)};  // Of those that are logged.
  std::optional<os::TimerFd> timer_;
  EpollRegistration cm_events_;
  EpollRegistration timer_events_;
};

}  // namespace farblock::net::rdma
