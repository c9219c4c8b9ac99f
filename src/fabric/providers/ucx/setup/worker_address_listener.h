// Listening at a worker's own address. See UcxLink for the exchange.
#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <vector>

#include "fabric/provider.h"
#include "fabric/providers/ucx/ucp/ucp_endpoint.h"
#include "os/thread/thread.h"

namespace farblock::fabric::ucx {

/// Serves all of one worker's listeners of this kind. Thread: the worker's.
class WorkerAddressListener final : private UcpEndpoint::Observer {
 public:
  /// The worker runs `mailbox` from its poll(), and closes it before it destroys this object.
  WorkerAddressListener(UcpWorker& ucp_worker, std::shared_ptr<os::Mailbox> mailbox)
      : ucp_worker_(ucp_worker), mailbox_(std::move(mailbox)) {}

  std::unique_ptr<ProviderListener> listen(OnIncoming on_incoming);
  /// It is called from inside UCX.
  void on_connect_request(Bytes message);

 private:
  class Handle;
  friend class AddressIncoming;

  // It is kept until the client has gone, so that the refusal is not lost.
  struct Refusal {
    explicit Refusal(UcpEndpoint::Observer& observer) : endpoint(observer) {}
    UcpEndpoint endpoint;
    Request request;
  };

  void refuse(Bytes client);
  void on_change() override;

  UcpWorker& ucp_worker_;
  std::shared_ptr<os::Mailbox> mailbox_;
  std::map<std::uint64_t, OnIncoming> listeners_;
  std::list<Refusal> refusals_;
};

/// A peer that has sent a connect request. It may move to any thread.
class AddressIncoming final : public Incoming {
 public:
  AddressIncoming(WorkerAddressListener& owner, std::vector<std::byte> address)
      : owner_(owner), mailbox_(owner.mailbox_), address_(std::move(address)) {}
  ~AddressIncoming() override;

  /// Returns its UCP worker's address. The caller must then send the reply.
  std::vector<std::byte> take() { return std::move(address_); }

 private:
  WorkerAddressListener& owner_;  // Used only by tasks in the mailbox.
  std::shared_ptr<os::Mailbox> mailbox_;
  std::vector<std::byte> address_;
};

}  // namespace farblock::fabric::ucx
