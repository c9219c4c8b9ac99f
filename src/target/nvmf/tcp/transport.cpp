#include "target/nvmf/tcp/transport.h"

#include "net/acceptor.h"
#include "net/host.h"
#include "target/local_users.h"
#include "target/nvmf/tcp/connection.h"

namespace farblock::target::nvmf::tcp {
namespace {

// A listener on [::] sees an IPv4 host's addresses in IPv6's form, which that host cannot use.
os::IpAddress unmapped(const os::IpAddress& address) {
  const auto& six = reinterpret_cast<const sockaddr_in6&>(address.storage);
  if (address.family() != AF_INET6 || !IN6_IS_ADDR_V4MAPPED(&six.sin6_addr)) return address;
  const sockaddr_in four{AF_INET, six.sin6_port, {six.sin6_addr.s6_addr32[3]}};
  return os::IpAddress::from(reinterpret_cast<const sockaddr*>(&four));
}

// Runs on the server's thread. A connection that has been reset already is just dropped.
void adopt_connection(Server& server, const Port& port, os::Fd socket) {
  const auto local = net::local_address_of(socket.get());
  auto stream = net::Stream::adopt(std::move(socket));
  if (!local || !stream) return;
  ConnectionInfo info{port.id, TransportType::kTcp, unmapped(*local), unmapped(stream->peer())};
  if (port.address.is_loopback()) {
    const Result<> own_user = check_local_user(*local, stream->peer().to_string());
    if (!own_user) info.other_user = own_user.error().message;
  }
  server.add(std::make_unique<TcpConnection>(server, std::move(info), std::move(*stream)));
}

// What the acceptor borrows, so it must be constructed first.
struct ListenerSockets {
  net::ListeningSocket listening;
  net::SocketSet set;
};

class TcpListener final : public Listener,
                          private ListenerSockets,
                          private net::Acceptor,
                          private os::Poller {
 public:
  TcpListener(ListenerSockets sockets, const Port& port, os::Loop& loop, ChooseServer choose,
              LogCallback log)
      : ListenerSockets(std::move(sockets)),
        Acceptor(set, listening.socket.get()),
        port_(port),
        loop_(loop),
        choose_(std::move(choose)),
        log_(std::move(log)) {}

  ~TcpListener() override {
    loop_.unwatch(set.epoll().fd());
    loop_.forget(*this);
  }

  Result<> start() {
    FARBLOCK_TRY(start_accepting());
    return loop_.watch(*this, set.epoll().fd());
  }

  [[nodiscard]] os::IpAddress address() const override { return listening.address; }

 private:
  bool poll() override { return set.dispatch(); }

  void on_accepted(os::Fd socket) override {
    Server& server = choose_();
    server.context.loop.post([&server, port = port_, accepted = std::move(socket)]() mutable {
      adopt_connection(server, port, std::move(accepted));
    });
  }

  void on_accept_failed(const Error& error) override {
    log(log_, LogLevel::kWarning, "{}", error.message);
  }

  // PendingConnections bounds the unfinished connections, so they hold few descriptors.
  bool free_descriptors() override { return false; }

  const Port port_;
  os::Loop& loop_;
  const ChooseServer choose_;
  const LogCallback log_;
};

class TcpTransport final : public Transport {
 public:
  explicit TcpTransport(const TransportSetup& setup) : keys_(setup.keys), log_(setup.options.log) {}

  Result<std::unique_ptr<PollGroup>> create_poll_group(Server& server) override {
    return TcpPollGroup::create(server, keys_);
  }

  Result<std::unique_ptr<Listener>> listen(const Port& port, os::Loop& loop,
                                           ChooseServer choose) override {
    auto listening = net::listen_on(port.address);
    FARBLOCK_TRY(listening);
    auto epoll = os::Epoll::create();
    FARBLOCK_TRY(epoll);
    auto listener = std::make_unique<TcpListener>(
        ListenerSockets{std::move(*listening), net::SocketSet(std::move(*epoll))}, port, loop,
        std::move(choose), log_);
    FARBLOCK_TRY(listener->start());
    return std::unique_ptr<Listener>(std::move(listener));
  }

 private:
  const KeyRing keys_;
  const LogCallback log_;
};

}  // namespace

std::unique_ptr<Transport> open_transport(const TransportSetup& setup) {
  return std::make_unique<TcpTransport>(setup);
}

}  // namespace farblock::target::nvmf::tcp
