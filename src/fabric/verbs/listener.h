// Listening for rdma connections.
#pragma once

#include <memory>
#include <optional>

#include "fabric/provider.h"
#include "fabric/verbs/cm_id.h"
#include "fabric/verbs/watcher.h"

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

class VerbsListener final : public ProviderListener {
 public:
  /// With no `address`, on the first one of the domain's devices.
  static Result<std::unique_ptr<ProviderListener>> open(const VerbsDomain& domain,
                                                        const os::Epoll& epoll,
                                                        std::optional<os::IpAddress> address,
                                                        OnIncoming on_incoming);
  VerbsListener(const VerbsDomain& domain, const os::Epoll& epoll, CmId id, OnIncoming on_incoming);

  [[nodiscard]] Place place() const override { return {.ip = id_.local_address()}; }

 private:
  void take_event();
  Result<> admit(CmEvent request);

  const VerbsDomain& domain_;
  OnIncoming on_incoming_;
  CmId id_;
  Watcher watcher_;
};

}  // namespace farblock::fabric::verbs
