// The shm provider: its domain, and the worker that decides when to check the sockets.
#include "fabric/provider.h"

#include "fabric/providers/shm/link.h"
#include "os/error.h"
#include "os/random.h"

namespace farblock::fabric {
namespace shm {
namespace {

// Polling an idle ring costs less than a doorbell, so this many links stay polled while idle.
constexpr std::size_t kIdlePolledLinks = 8;
// While some links wait for doorbells, the sockets are checked once in this many empty polls.
constexpr unsigned kPollsPerSocketCheck = 256;
constexpr unsigned kWeightOfBusyPoll = 16;

// An abstract socket has no mode to keep other users out.
bool may_connect(const Incoming& peer, const LogCallback& on_log) {
  const uid_t user =
      os::peer_credentials(static_cast<const IncomingSocket&>(peer).socket.get()).uid;
  if (os::is_own_user_or_root(user)) return true;
  log(on_log, LogLevel::kWarning,
      "refused a connection from user {}; to admit others, listen on a path and set its mode",
      user);
  return false;
}

class ShmWorker final : public ProviderWorker {
 public:
  ShmWorker(os::Epoll epoll, LogCallback log)
      : group_{net::SocketSet(std::move(epoll)), counters}, log_(std::move(log)) {}

  Result<std::unique_ptr<ProviderListener>> listen(const ProviderAddress& address,
                                                   OnIncoming on_incoming) override {
    const std::string path = address.path.empty() ? fmt::format("@farblock-{:016x}{:016x}",
                                                                os::random_id(), os::random_id())
                                                  : address.path;
    auto opened = os::UnixListener::open(path, SOCK_SEQPACKET, address.access);
    FARBLOCK_TRY(opened);
    const auto socket = std::make_shared<os::UnixListener>(std::move(*opened));
    return SocketListener::start(
        group_.sockets, socket->fd(), socket, {.path = path},
        [this, abstract = path.starts_with('@'), deliver = std::move(on_incoming)](auto peer) {
          if (!abstract || may_connect(*peer, log_)) deliver(std::move(peer));
        },
        log_);
  }

  Result<std::unique_ptr<Link>> connect(const ProviderAddress& address,
                                        const std::optional<os::IpAddress>& /*source*/,
                                        LinkEvents& events) override {
    auto socket = os::connect_unix(address.path, SOCK_SEQPACKET);
    FARBLOCK_TRY(socket);
    auto channel = std::make_shared<Channel>(std::move(*socket));
    PskAuthenticator* authenticator = events.authenticator();
    FARBLOCK_TRY(authenticator != nullptr ? channel->send_proof(authenticator->challenge())
                                          : channel->send_memory());
    return ShmLink::start(group_, std::move(channel), events);
  }

  Result<std::unique_ptr<Link>> adopt(std::unique_ptr<Incoming> incoming,
                                      LinkEvents& events) override {
    os::Fd& socket = static_cast<IncomingSocket&>(*incoming).socket;
    return ShmLink::start(group_, std::make_shared<Channel>(std::move(socket)), events);
  }

  void submit() override {
    group_.unsubmitted.drain([](ShmLink& link) { link.submit(); });
  }

  bool poll() override {
    bool worked = should_check_sockets() && group_.sockets.dispatch();
    group_.polled.for_each([&](ShmLink& link) { worked |= link.poll(); });
    if (group_.polled_count != group_.link_count) {
      polls_since_check_ += worked ? kWeightOfBusyPoll : 1;
    }
    return worked;
  }

  bool arm() override {
    submit();  // No hazard flag stays set during a sleep.
    group_.check_sockets_soon = true;
    bool idle = true;
    group_.polled.for_each([&](ShmLink& link) { idle = idle && link.arm(); });
    return idle;
  }

  [[nodiscard]] int fd() const override { return shared_epoll()->fd(); }
  [[nodiscard]] const os::Epoll* shared_epoll() const override { return &group_.sockets.epoll(); }

 private:
  bool should_check_sockets() {
    if (const TimePoint time = os::coarse_now(); time != tick_) {
      tick_ = time;
      group_.polled.for_each([this](ShmLink& link) {
        if (group_.polled_count > kIdlePolledLinks) link.stop_polling_if_idle();
      });
    } else if (!group_.check_sockets_soon && !group_.polled.empty() &&
               polls_since_check_ < kPollsPerSocketCheck) {
      return false;
    }
    group_.check_sockets_soon = false;
    polls_since_check_ = 0;
    return true;
  }

  PollGroup group_;
  LogCallback log_;
  TimePoint tick_;
  unsigned polls_since_check_ = 0;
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
