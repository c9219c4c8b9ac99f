// The tcp provider: its domain, and the worker that decides which sockets to look at.
#include "fabric/provider.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>

#include "fabric/providers/tcp/link.h"
#include "os/error.h"

namespace farblock::fabric {
namespace tcp {
namespace {

// Beside hot links, a quiet epoll set is looked at only once in so many polls.
constexpr unsigned kPollsPerLook = 16;
// It counts as quiet after this many looks that found nothing.
constexpr unsigned kLooksUntilQuiet = 256;

os::IpAddress with_port(os::IpAddress address, std::uint16_t port) {
  static_assert(offsetof(sockaddr_in, sin_port) == offsetof(sockaddr_in6, sin6_port));
  const std::uint16_t stored = htons(port);
  std::memcpy(reinterpret_cast<char*>(&address.storage) + offsetof(sockaddr_in, sin_port), &stored,
              sizeof(stored));
  return address;
}

os::IpAddress loopback(int family) {
  return *os::parse_ip(family == AF_INET6 ? "::1" : "127.0.0.1", 0);
}

bool is_ours(const os::IpAddress& address) {
  const os::Fd probe(socket(address.family(), SOCK_DGRAM | SOCK_CLOEXEC, 0));
  return probe && bind(probe.get(), address.get(), address.size()) == 0;
}

// An address by which other machines may reach this one; loopback if it has none.
os::IpAddress outward_address(int family) {
  os::IpAddress found = loopback(family);
  ifaddrs* interfaces = nullptr;
  if (getifaddrs(&interfaces) != 0) return found;
  for (const ifaddrs* entry = interfaces; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr || entry->ifa_addr->sa_family != family ||
        (entry->ifa_flags & (IFF_RUNNING | IFF_LOOPBACK)) != IFF_RUNNING) {
      continue;
    }
    const os::IpAddress address = os::IpAddress::from(entry->ifa_addr);
    if (address.host().find('%') != std::string::npos) continue;  // Link-local.
    found = address;
    break;
  }
  freeifaddrs(interfaces);
  return found;
}

class TcpWorker final : public ProviderWorker {
 public:
  TcpWorker(os::Epoll epoll, os::Mapping buffer, const os::IpAddress& home, LogCallback log)
      : links_{SocketSet(std::move(epoll)), std::move(buffer), counters},
        home_(home),
        log_(std::move(log)) {}

  Result<std::unique_ptr<ProviderListener>> listen(const ProviderAddress& place,
                                                   OnIncoming on_incoming) override {
    if (!place.path.empty()) return not_an_address(place);
    auto listening = listen_on(place.ip.value_or(home_));
    FARBLOCK_TRY(listening);
    os::IpAddress address = listening->address;
    if (address.is_wildcard())
      address = with_port(outward_address(address.family()), address.port());
    const auto socket = std::make_shared<os::Fd>(std::move(listening->socket));
    return SocketListener::start(
        links_.sockets, socket->get(), socket, {.ip = address},
        [deliver = std::move(on_incoming)](os::Fd accepted) {
          deliver(std::make_unique<IncomingSocket>(std::move(accepted)));
        },
        log_);
  }

  Result<std::unique_ptr<Link>> connect(const ProviderAddress& place,
                                        const std::optional<os::IpAddress>& source,
                                        LinkEvents& sink) override {
    if (!place.ip) return not_an_address(place);
    return link_over(Stream::connect(*place.ip, source), TcpLink::State::kConnecting, sink);
  }

  Result<std::unique_ptr<Link>> adopt(std::unique_ptr<Incoming> incoming,
                                      LinkEvents& sink) override {
    return link_over(Stream::adopt(std::move(static_cast<IncomingSocket&>(*incoming).socket)),
                     TcpLink::State::kOpen, sink);
  }

  void submit() override {
    links_.unsent.drain([](TcpLink& link) { link.submit(); });
  }

  bool poll() override {
    bool worked = report();
    links_.hot.for_each([&](TcpLink& link) { worked |= link.poll(); });
    if (should_look()) {
      const bool found = links_.sockets.dispatch();
      empty_looks_ = found ? 0 : std::min(empty_looks_ + 1, kLooksUntilQuiet);
      worked |= found;
    }
    return worked;
  }

  bool arm() override {
    if (!links_.due.empty() || !links_.unsent.empty()) return false;
    ++links_.sleeps;
    links_.buffers.trim(now());
    bool failed = false;
    links_.hot.for_each([&](TcpLink& link) { failed |= !link.cool(); });
    return !failed;
  }

  [[nodiscard]] int fd() const override { return shared_epoll()->fd(); }
  [[nodiscard]] const os::Epoll* shared_epoll() const override { return &links_.sockets.epoll(); }

 private:
  static Failure not_an_address(const ProviderAddress& place) {
    return fail(Errc::kInvalidArgument, "'{}' is not a tcp address; use tcp://HOST[:PORT]",
                printable(place.path));
  }

  Result<std::unique_ptr<Link>> link_over(Result<Stream> stream, TcpLink::State state,
                                          LinkEvents& sink) {
    FARBLOCK_TRY(stream);
    return std::unique_ptr<Link>(new TcpLink(links_, std::move(*stream), state, sink));
  }

  bool report() {
    if (links_.due.empty()) return false;
    links_.due.drain([](TcpLink& link) { link.report(); });
    return true;
  }

  bool should_look() {
    if (links_.hot.empty()) return true;
    if (const TimePoint time = now(); time != tick_) {
      tick_ = time;
      links_.hot.for_each([](TcpLink& link) {
        if (link.was_idle()) link.cool();
      });
      return true;
    }
    return empty_looks_ < kLooksUntilQuiet || ++polls_ % kPollsPerLook == 0;
  }

  Links links_;
  os::IpAddress home_;
  LogCallback log_;
  TimePoint tick_;
  unsigned polls_ = 0;
  unsigned empty_looks_ = 0;
};

class TcpDomain final : public ProviderDomain {
 public:
  TcpDomain(const os::IpAddress& home, LogCallback log) : home_(home), log_(std::move(log)) {}

  Result<std::unique_ptr<ProviderWorker>> create_worker() override {
    auto epoll = os::Epoll::create();
    FARBLOCK_TRY(epoll);
    auto buffer = os::Mapping::anonymous(Receiver::kSharedBufferBytes);
    FARBLOCK_TRY(buffer);
    return std::unique_ptr<ProviderWorker>(
        new TcpWorker(std::move(*epoll), std::move(*buffer), home_, log_));
  }

  Result<std::unique_ptr<Registration>> register_memory(std::span<std::byte> /*memory*/,
                                                        const RegionOptions& /*options*/) override {
    return std::make_unique<Registration>();
  }

 private:
  os::IpAddress home_;  // Where a listener goes that is given no place.
  LogCallback log_;
};

Result<std::unique_ptr<ProviderDomain>> open(std::span<const os::IpAddress> near,
                                             const DomainOptions& options) {
  os::IpAddress home = loopback(AF_INET);
  for (const os::IpAddress& address : near) {
    if (!is_ours(with_port(address, 0))) continue;
    home = with_port(address, 0);
    break;
  }
  return std::unique_ptr<ProviderDomain>(new TcpDomain(home, options.log));
}

Diagnosis diagnose() {
  Diagnosis diagnosis;
  for (const int family : {AF_INET, AF_INET6}) {
    const os::IpAddress address = outward_address(family);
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
