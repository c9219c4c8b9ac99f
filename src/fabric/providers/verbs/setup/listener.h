// Listening for rdma connections.
#pragma once

#include "fabric/provider.h"
#include "fabric/providers/verbs/common.h"
#include "fabric/providers/verbs/wire.h"

namespace farblock::fabric::verbs {

class VerbsDomain;

/// A connect request with valid private data, on a device of the domain.
class VerbsIncoming final : public Incoming {
 public:
  VerbsIncoming(CmId id, const Hello& hello) : id_(std::move(id)), hello_(hello) {}
  ~VerbsIncoming() override {
    if (id_.get() != nullptr) id_.reject(bytes_of(rejection(RejectReason::kUnstated)));
  }

  CmId take_id() { return std::move(id_); }
  [[nodiscard]] const Hello& hello() const { return hello_; }

 private:
  CmId id_;
  Hello hello_;
};

/// Thread: its worker's.
class VerbsListener final : public ProviderListener {
 public:
  VerbsListener(const VerbsDomain& domain, const os::Epoll& epoll, const os::IpAddress& address,
                OnIncoming on_incoming);
  Result<> start() { return listener_.start(); }

  [[nodiscard]] ProviderAddress address() const override { return {.ip = listener_.address()}; }

 private:
  Result<> admit(CmEvent request);

  const VerbsDomain& domain_;
  OnIncoming on_incoming_;
  CmListener listener_;
};

}  // namespace farblock::fabric::verbs
