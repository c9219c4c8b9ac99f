// Listening for rdma connections.
#pragma once

#include <optional>
#include <string>

#include "fabric/provider.h"
#include "fabric/providers/verbs/epoll_registration.h"
#include "fabric/providers/verbs/setup/cm_id.h"

namespace farblock::fabric::verbs {

class VerbsDomain;

/// A connect request with valid private data, on a device of the domain.
class VerbsIncoming final : public Incoming {
 public:
  VerbsIncoming(CmId id, const Hello& hello) : id_(std::move(id)), hello_(hello) {}
  ~VerbsIncoming() override {
    if (id_.get() != nullptr) id_.reject(RejectReason::kUnstated);
  }

  CmId take_id() { return std::move(id_); }
  [[nodiscard]] const Hello& hello() const { return hello_; }

 private:
  CmId id_;
  Hello hello_;
};

/// Follows its address to another device of the domain. Thread: its worker's.
class VerbsListener final : public ProviderListener {
 public:
  VerbsListener(const VerbsDomain& domain, const os::Epoll& epoll, const os::IpAddress& address,
                os::TimerFd timer, OnIncoming on_incoming);
  Result<> start();

  [[nodiscard]] ProviderAddress address() const override { return {.ip = address_}; }

 private:
  /// The kernel reports a bond's failover only if the hardware address changes, and may do so
  /// before it has moved the IP address to the other device. So a listener also checks
  /// periodically.
  static constexpr Duration kAddressCheckPeriod = std::chrono::milliseconds(500);

  Result<> listen();
  void listen_again();
  void check_address();
  void take_event();
  Result<> admit(CmEvent request);

  const VerbsDomain& domain_;
  OnIncoming on_incoming_;
  os::IpAddress address_;
  std::optional<CmId> id_;  // Empty while it cannot listen.
  std::string problem_;     // The last reason for that which was logged.
  os::TimerFd timer_;
  EpollRegistration cm_events_;
  EpollRegistration timer_events_;
};

}  // namespace farblock::fabric::verbs
