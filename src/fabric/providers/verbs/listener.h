// Listening for rdma connections.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "fabric/provider.h"
#include "fabric/providers/verbs/cm_id.h"
#include "fabric/providers/verbs/epoll_registration.h"

namespace farblock::fabric::verbs {

class VerbsDomain;

/// A connect request whose private data is ours, on a device of the domain.
class VerbsIncoming final : public Incoming {
 public:
  VerbsIncoming(CmId id, const Hello& hello) : id_(std::move(id)), hello_(hello) {}
  ~VerbsIncoming() override {
    if (id_.get() != nullptr) id_.reject(Refusal::kUnstated);
  }

  CmId take_id() { return std::move(id_); }
  [[nodiscard]] const Hello& hello() const { return hello_; }

 private:
  CmId id_;
  Hello hello_;
};

/// When its address moves to another device of the domain, it listens there.
class VerbsListener final : public ProviderListener {
 public:
  /// With no `address`, on the first one of the domain's devices.
  static Result<std::unique_ptr<ProviderListener>> open(const VerbsDomain& domain,
                                                        const os::Epoll& epoll,
                                                        std::optional<os::IpAddress> address,
                                                        OnIncoming on_incoming);
  VerbsListener(const VerbsDomain& domain, const os::Epoll& epoll, const os::IpAddress& address,
                os::TimerFd timer, OnIncoming on_incoming);

  [[nodiscard]] ProviderAddress address() const override { return {.ip = address_}; }

 private:
  Result<> listen();
  void listen_again();
  void look_for_address();
  void take_event();
  Result<> admit(CmEvent request);

  const VerbsDomain& domain_;
  OnIncoming on_incoming_;
  os::IpAddress address_;
  std::optional<CmId> id_;  // Empty while it cannot listen.
  std::string problem_;     // Why not, as last logged.
  os::TimerFd timer_;
  Watcher watcher_;
  Watcher timer_watcher_;
};

}  // namespace farblock::fabric::verbs
