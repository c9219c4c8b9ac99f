// Listening at a worker's own address. See UcxLink for the exchange.
#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <vector>

#include "fabric/provider.h"
#include "fabric/providers/ucx/ucp_endpoint.h"
#include "os/thread/thread.h"

namespace farblock::fabric::ucx {

/// All of one worker's listeners of this kind. Thread: the worker's.
class Door final : private Channel::Observer {
 public:
  /// The worker runs `mailbox` from its poll(), and closes it before the door goes.
  Door(Engine& engine, std::shared_ptr<os::Mailbox> mailbox)
      : engine_(engine), mailbox_(std::move(mailbox)) {}

  std::unique_ptr<ProviderListener> listen(OnIncoming on_incoming);
  /// From inside UCX.
  void on_knock(Bytes message);

 private:
  class AddressListener;
  friend class Caller;

  // Stays until the caller has gone, so that the refusal is not lost.
  struct Refusal {
    explicit Refusal(Channel::Observer& observer) : channel(observer) {}
    Channel channel;
    Request request;
  };

  void answer(std::uint64_t listener, std::vector<std::byte> caller);
  void refuse(Bytes caller);
  void on_change() override;

  Engine& engine_;
  std::shared_ptr<os::Mailbox> mailbox_;
  std::map<std::uint64_t, OnIncoming> listeners_;
  std::list<Refusal> refusals_;
};

/// A peer that has knocked.
class Caller final : public Incoming {
 public:
  Caller(Door& door, std::vector<std::byte> address)
      : door_(door), mailbox_(door.mailbox_), address_(std::move(address)) {}
  ~Caller() override;

  /// Its worker's address. From now on answering it is the taker's job.
  std::vector<std::byte> take() { return std::move(address_); }

 private:
  Door& door_;  // Only for tasks in its mailbox, which outlives it.
  std::shared_ptr<os::Mailbox> mailbox_;
  std::vector<std::byte> address_;
};

}  // namespace farblock::fabric::ucx
