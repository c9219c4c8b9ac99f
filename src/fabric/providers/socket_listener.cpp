#include "fabric/providers/socket_listener.h"

#include "os/error.h"

namespace farblock::fabric {

Result<std::unique_ptr<ProviderListener>> SocketListener::start(net::SocketSet& sockets, int socket,
                                                                std::shared_ptr<void> owner,
                                                                ProviderAddress address,
                                                                OnIncoming on_incoming,
                                                                LogCallback log) {
  std::unique_ptr<SocketListener> listener(new SocketListener(sockets, socket));
  listener->owner_ = std::move(owner);
  listener->address_ = std::move(address);
  listener->on_incoming_ = std::move(on_incoming);
  listener->log_ = std::move(log);
  FARBLOCK_TRY(listener->start_accepting());
  return std::unique_ptr<ProviderListener>(std::move(listener));
}

void SocketListener::on_accepted(os::Fd socket) {
  on_incoming_(std::make_unique<IncomingSocket>(std::move(socket)));
}

void SocketListener::on_accept_failed(const Error& error) {
  log(log_, LogLevel::kWarning, "{}", error.message);
}

}  // namespace farblock::fabric
