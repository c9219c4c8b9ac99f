// The shm provider: its domain, and the worker that decides when to look at sockets.
#include "fabric/provider.h"

#include <unistd.h>

#include "fabric/providers/shm/link.h"
#include "os/error.h"
#include "os/random.h"

namespace farblock::fabric {
namespace shm {
namespace {

// Looking at an idle ring costs less than waking it, so this many stay hot while they are idle.
constexpr std::size_t kIdleHotLinks = 8;
// While some links wait for bells, the sockets are looked at once in this many empty polls.
constexpr unsigned kPollsPerLook = 256;
constexpr unsigned kWeightOfBusyPoll = 16;

// An abstract socket has no mode to keep other users out.
bool may_connect(const os::Fd& socket, const LogCallback& sink) {
  const uid_t user = credentials_of(socket.get()).uid;
  if (user == geteuid() || user == 0) return true;
  log(sink, LogLevel::kWarning,
      "refused a connection from user {}; to admit others, listen on a path and set its mode",
      user);
  return false;
}

class ShmWorker final : public ProviderWorker {
 public:
  ShmWorker(os::Epoll epoll, LogCallback log)
      : links_{SocketSet(std::move(epoll)), counters}, log_(std::move(log)) {}

  Result<std::unique_ptr<ProviderListener>> listen(const ProviderAddress& place,
                                                   OnIncoming on_incoming) override {
    const std::string path = place.path.empty() ? fmt::format("@farblock-{:016x}{:016x}",
                                                              os::random_id(), os::random_id())
                                                : place.path;
    auto opened = os::UnixListener::open(path, SOCK_SEQPACKET, place.access);
    FARBLOCK_TRY(opened);
    const auto socket = std::make_shared<os::UnixListener>(std::move(*opened));
    return SocketListener::start(
        links_.sockets, socket->fd(), socket, {.path = path},
        [this, abstract = path.starts_with('@'), deliver = std::move(on_incoming)](os::Fd peer) {
          if (abstract && !may_connect(peer, log_)) return;
          deliver(std::make_unique<IncomingSocket>(std::move(peer)));
        },
        log_);
  }

  Result<std::unique_ptr<Link>> connect(const ProviderAddress& place,
                                        const std::optional<os::IpAddress>& /*source*/,
                                        LinkEvents& sink) override {
    auto socket = os::connect_unix(place.path, SOCK_SEQPACKET);
    FARBLOCK_TRY(socket);
    auto channel = std::make_shared<Channel>(std::move(*socket));
    PskAuthenticator* authenticator = sink.authenticator();
    FARBLOCK_TRY(authenticator != nullptr ? channel->send_proof(authenticator->challenge())
                                          : channel->offer_memory());
    return ShmLink::start(links_, std::move(channel), sink);
  }

  Result<std::unique_ptr<Link>> adopt(std::unique_ptr<Incoming> incoming,
                                      LinkEvents& sink) override {
    os::Fd& socket = static_cast<IncomingSocket&>(*incoming).socket;
    return ShmLink::start(links_, std::make_shared<Channel>(std::move(socket)), sink);
  }

  void submit() override {
    links_.unsubmitted.drain([](ShmLink& link) { link.submit(); });
  }

  bool poll() override {
    bool worked = should_look() && links_.sockets.dispatch();
    links_.hot.for_each([&](ShmLink& link) { worked |= link.poll(); });
    if (links_.hot_count != links_.count) polls_since_look_ += worked ? kWeightOfBusyPoll : 1;
    return worked;
  }

  bool arm() override {
    submit();  // No mark is held across a sleep.
    links_.look_soon = true;
    bool idle = true;
    links_.hot.for_each([&](ShmLink& link) { idle = idle && link.doze(); });
    return idle;
  }

  [[nodiscard]] int fd() const override { return shared_epoll()->fd(); }
  [[nodiscard]] const os::Epoll* shared_epoll() const override { return &links_.sockets.epoll(); }

 private:
  bool should_look() {
    if (const TimePoint time = os::coarse_now(); time != tick_) {
      tick_ = time;
      links_.hot.for_each([this](ShmLink& link) {
        if (links_.hot_count > kIdleHotLinks) link.cool_if_idle();
      });
    } else if (!links_.look_soon && !links_.hot.empty() && polls_since_look_ < kPollsPerLook) {
      return false;
    }
    links_.look_soon = false;
    polls_since_look_ = 0;
    return true;
  }

  Links links_;
  LogCallback log_;
  TimePoint tick_;
  unsigned polls_since_look_ = 0;
};

class ShmDomain final : public ProviderDomain {
 public:
  explicit ShmDomain(LogCallback log) : log_(std::move(log)) {}

  Result<std::unique_ptr<ProviderWorker>> create_worker() override {
    auto epoll = os::Epoll::create();
    FARBLOCK_TRY(epoll);
    return std::unique_ptr<ProviderWorker>(new ShmWorker(std::move(*epoll), log_));
  }

  Result<std::unique_ptr<Registration>> register_memory(std::span<std::byte> /*memory*/,
                                                        const RegionOptions& options) override {
    return std::unique_ptr<Registration>(new ShmRegistration(options));
  }

  [[nodiscard]] bool shares_descriptors() const override { return true; }

 private:
  LogCallback log_;
};

Result<std::unique_ptr<ProviderDomain>> open(std::span<const os::IpAddress> /*near*/,
                                             const DomainOptions& options) {
  return std::unique_ptr<ProviderDomain>(new ShmDomain(options.log));
}

Diagnosis diagnose() {
  const auto memory = os::create_sealed_memory("farblock-probe", os::page_bytes());
  if (memory) return {.findings = {"sealed shared memory is available"}};
  return {.problem = make_error(memory.error().code, "{}; allow memfd_create, or use tcp://",
                                memory.error().message)};
}

}  // namespace
}  // namespace shm

const Provider shm_provider{.open = shm::open, .diagnose = shm::diagnose};

}  // namespace farblock::fabric
