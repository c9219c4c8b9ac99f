// The tcp provider: its domain, and the worker that decides which sockets to check.
#include "fabric/provider.h"

#include "fabric/providers/host.h"
#include "fabric/providers/tcp/link.h"
#include "net/outward_address.h"
#include "os/error.h"

namespace farblock::fabric {
namespace tcp {
namespace {

bool is_ours(const os::IpAddress& address) {
  const os::Fd probe(socket(address.family(), SOCK_DGRAM | SOCK_CLOEXEC, 0));
  return probe && bind(probe.get(), with_port(address, 0).get(), address.size()) == 0;
}

class TcpWorker final : public ProviderWorker {
 public:
  TcpWorker(os::Epoll epoll, os::Mapping buffer, const os::IpAddress& default_address,
            LogCallback log)
      : group_{net::SocketSet(std::move(epoll)), std::move(buffer), counters},
        default_address_(default_address),
        log_(std::move(log)) {}

  Result<std::unique_ptr<ProviderListener>> listen(const ProviderAddress& address,
                                                   OnIncoming on_incoming) override {
    if (!address.path.empty()) return not_an_address(address);
    auto listening = net::listen_on(address.ip.value_or(default_address_));
    FARBLOCK_TRY(listening);
    os::IpAddress bound = listening->address;
    if (bound.is_wildcard()) bound = with_port(net::outward_address(bound.family()), bound.port());
    const auto socket = std::make_shared<os::Fd>(std::move(listening->socket));
    return SocketListener::start(group_.sockets, socket->get(), socket, {.ip = bound},
                                 std::move(on_incoming), log_);
  }

  Result<std::unique_ptr<Link>> connect(const ProviderAddress& address,
                                        const std::optional<os::IpAddress>& source,
                                        LinkEvents& events) override {
    if (!address.ip) return not_an_address(address);
    return link_over(net::Stream::connect(*address.ip, source), TcpLink::State::kConnecting,
                     events);
  }

  Result<std::unique_ptr<Link>> adopt(std::unique_ptr<Incoming> incoming,
                                      LinkEvents& events) override {
    return link_over(net::Stream::adopt(std::move(static_cast<IncomingSocket&>(*incoming).socket)),
                     TcpLink::State::kOpen, events);
  }

  void submit() override {
    group_.unsent.drain([](TcpLink& link) { link.submit(); });
  }

  bool poll() override {
    bool worked = !group_.to_report.empty();
    group_.to_report.drain([](TcpLink& link) { link.report(); });
    return group_.busy.poll(group_.sockets) || worked;
  }

  bool arm() override {
    if (!group_.to_report.empty() || !group_.unsent.empty()) return false;
    group_.scratch_pool.trim(now());
    return group_.busy.arm();
  }

  [[nodiscard]] int fd() const override { return shared_epoll()->fd(); }
  [[nodiscard]] const os::Epoll* shared_epoll() const override { return &group_.sockets.epoll(); }

 private:
  static Failure not_an_address(const ProviderAddress& address) {
    return fail(Errc::kInvalidArgument, "'{}' is not a tcp address; use tcp://HOST[:PORT]",
                printable(address.path));
  }

  Result<std::unique_ptr<Link>> link_over(Result<net::Stream> stream, TcpLink::State state,
                                          LinkEvents& events) {
    FARBLOCK_TRY(stream);
    return std::unique_ptr<Link>(new TcpLink(group_, std::move(*stream), state, events));
  }

  PollGroup group_;
  os::IpAddress default_address_;
  LogCallback log_;
};

class TcpDomain final : public ProviderDomain {
 public:
  TcpDomain(const os::IpAddress& default_address, LogCallback log)
      : default_address_(default_address), log_(std::move(log)) {}

  Result<std::unique_ptr<ProviderWorker>> create_worker() override {
    auto epoll = os::Epoll::create();
    FARBLOCK_TRY(epoll);
    auto buffer = os::Mapping::anonymous(Receiver::kSharedBufferBytes);
    FARBLOCK_TRY(buffer);
    return std::unique_ptr<ProviderWorker>(
        new TcpWorker(std::move(*epoll), std::move(*buffer), default_address_, log_));
  }

  Result<std::unique_ptr<Registration>> register_memory(std::span<std::byte> /*memory*/,
                                                        const RegionOptions& /*options*/) override {
    return std::make_unique<Registration>();
  }

 private:
  os::IpAddress default_address_;  // For a listener that is given no address.
  LogCallback log_;
};

Result<std::unique_ptr<ProviderDomain>> open(std::span<const os::IpAddress> near,
                                             const DomainOptions& options) {
  const auto own = std::ranges::find_if(near, is_ours);
  const os::IpAddress default_address =
      own != near.end() ? with_port(*own, 0) : net::loopback_address(AF_INET);
  return std::unique_ptr<ProviderDomain>(new TcpDomain(default_address, options.log));
}

Diagnosis diagnose() {
  Diagnosis diagnosis;
  for (const int family : {AF_INET, AF_INET6}) {
    const os::IpAddress address = net::outward_address(family);
    if (!is_ours(address)) continue;
    diagnosis.findings.push_back(
        fmt::format("IPv{} address {}", family == AF_INET ? 4 : 6, address.host()));
  }
  if (diagnosis.findings.empty()) {
    diagnosis.problem = Error{Errc::kNotFound,
                              "this machine has no IP address; bring an interface up, if only with "
                              "`ip link set lo up`"};
  }
  return diagnosis;
}

}  // namespace
}  // namespace tcp

const Provider tcp_provider{.open = tcp::open, .diagnose = tcp::diagnose};

}  // namespace farblock::fabric
