// The listener of the providers that are built on sockets.
#pragma once

#include "fabric/provider.h"
#include "net/acceptor.h"
#include "os/fd.h"
#include "os/process/fork.h"

namespace farblock::fabric {

struct IncomingSocket final : Incoming {
  explicit IncomingSocket(os::Fd accepted) : socket(std::move(accepted)) {}
  os::Fd socket;
};

class SocketListener final : public ProviderListener, private net::Acceptor {
 public:
  /// `owner` keeps `socket` open, and is released with the listener. It delivers IncomingSockets.
  static Result<std::unique_ptr<ProviderListener>> start(net::SocketSet& sockets, int socket,
                                                         std::shared_ptr<void> owner,
                                                         ProviderAddress address,
                                                         OnIncoming on_incoming, LogCallback log);
  ~SocketListener() override { stop_accepting(); }

  [[nodiscard]] ProviderAddress address() const override { return address_; }

 private:
  SocketListener(net::SocketSet& sockets, int socket)
      : Acceptor(sockets, socket), fork_hook_(os::close_in_child(socket)) {}
  void on_accepted(os::Fd socket) override;
  void on_accept_failed(const Error& error) override;
  bool free_descriptors() override { return reclaim_descriptors && reclaim_descriptors(); }

  std::shared_ptr<void> owner_;
  os::ForkHook fork_hook_;
  ProviderAddress address_;
  OnIncoming on_incoming_;
  LogCallback log_;
};

}  // namespace farblock::fabric
