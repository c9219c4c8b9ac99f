// Drives UCX for a worker's links and listeners, and lets the thread sleep.
#include "fabric/providers/ucx/worker.h"

#include <sys/epoll.h>

#include "fabric/providers/ucx/devices.h"
#include "fabric/providers/ucx/link.h"
#include "fabric/providers/ucx/poll_group.h"
#include "fabric/providers/ucx/socket_listener.h"
#include "fabric/providers/ucx/worker_address_listener.h"
#include "os/error.h"

namespace farblock::fabric::ucx {
namespace {

// UCX takes some steps of connecting and closing without making its descriptor readable.
constexpr Duration kWatchEvery = std::chrono::milliseconds(10);

// Its address is long, and means nothing to a reader.
constexpr const char* kNameOfWorker = "a UCX worker";

class UcxWorker final : public ProviderWorker, private Engine::Receiver {
 public:
  UcxWorker(const Context& context, os::Epoll epoll, os::TimerFd timer,
            std::shared_ptr<os::Mailbox> mailbox)
      : context_(context),
        agenda_{counters, std::move(epoll)},
        timer_(std::move(timer)),
        mailbox_(std::move(mailbox)) {}
  ~UcxWorker() override { mailbox_->close(); }

  Result<> start() {
    auto engine = Engine::create(context_, *this);
    FARBLOCK_TRY(engine);
    engine_ = std::move(*engine);
    agenda_.engines.push_back(engine_.get());
    door_.emplace(*engine_, mailbox_);
    for (const int source : {engine_->fd(), timer_.fd(), mailbox_->fd()}) {
      FARBLOCK_TRY(agenda_.epoll.add(source, EPOLLIN, nullptr));
    }
    return {};
  }

  Result<std::unique_ptr<ProviderListener>> listen(const ProviderAddress& place,
                                                   OnIncoming on_incoming) override {
    if (place.ip) {
      FARBLOCK_TRY(check_address(*place.ip));
      auto listener = listen_on_socket(*engine_, mailbox_, *place.ip, std::move(on_incoming));
      if (!listener)
        return fail(listener.error(), "cannot listen on ucx://{}", place.ip->to_string());
      return listener;
    }
    if (place.path.empty()) return door_->listen(std::move(on_incoming));
    return fail(Errc::kInvalidArgument,
                "a worker address cannot be chosen; write ucx://HOST[:PORT]");
  }

  Result<std::unique_ptr<Link>> connect(const ProviderAddress& place,
                                        const std::optional<os::IpAddress>& source,
                                        LinkEvents& sink) override {
    if (place.ip) {
      FARBLOCK_TRY(check_address(*place.ip));
      // UCX finds its device by this address. Without one it stays silent until the deadline.
      if (source && !source->is_wildcard() && !is_on_an_interface(*source)) {
        return fail(Errc::kNotFound,
                    "cannot connect from {}: UCX needs an interface's own address; choose one that "
                    "`ip address` lists",
                    source->host());
      }
      return make_link(sink, place.ip->to_string(),
                       [&](UcxLink& link) { return link.connect(*engine_, *place.ip, source); });
    }
    const std::vector<std::byte> blob = from_hex(place.path);
    const std::optional<Sealed> listener = unseal(kAddressLabel, blob);
    if (!listener) {
      return fail(
          Errc::kInvalidArgument,
          "the worker address is cut short or altered; pass on the listener's whole address");
    }
    return make_link(sink, kNameOfWorker,
                     [&](UcxLink& link) { return link.knock(context_, *listener); });
  }

  Result<std::unique_ptr<Link>> adopt(std::unique_ptr<Incoming> incoming,
                                      LinkEvents& sink) override {
    if (auto* caller = dynamic_cast<Caller*>(incoming.get())) {
      return make_link(sink, kNameOfWorker,
                       [&](UcxLink& link) { return link.welcome(*engine_, caller->take()); });
    }
    auto& waiting = static_cast<SocketIncoming&>(*incoming);
    return make_link(sink, waiting.peer_name(), [&](UcxLink& link) {
      return waiting.take(
          [&](ucp_conn_request_h request) { return link.accept(*engine_, request); });
    });
  }

  void submit() override {
    agenda_.to_submit.drain([](UcxLink& link) { link.submit(); });
  }

  bool poll() override {
    if (std::exchange(timer_started_, false)) timer_.stop();
    bool worked = progress();
    agenda_.settled = !worked;
    if (mailbox_->run()) {
      worked = true;
      agenda_.settled = false;
    }
    worked |= !agenda_.to_serve.empty();
    agenda_.to_serve.drain([](UcxLink& link) { link.serve(); });
    agenda_.to_watch.drain([&](UcxLink& link) { worked |= link.watch(); });
    return worked;
  }

  bool arm() override {
    if (!agenda_.settled || !agenda_.to_serve.empty()) return false;
    for (Engine* engine : agenda_.engines) {
      if (!engine->arm()) return false;
    }
    if (!agenda_.to_watch.empty()) {
      timer_.start_once(kWatchEvery);
      timer_started_ = true;
    }
    return true;
  }

  [[nodiscard]] int fd() const override { return agenda_.epoll.fd(); }

 private:
  [[nodiscard]] Result<> check_address(const os::IpAddress& address) const {
    // Linux's rdma_cm takes a loopback address for the wildcard.
    if (address.is_loopback() && !context_.connects_over_tcp()) {
      return fail(Errc::kUnsupported, "no RDMA device has the loopback address {}{}",
                  address.host(), context_.hint());
    }
    if (address.family() == context_.family()) return {};
    return fail(Errc::kUnsupported,
                "ucx uses one IP family at a time, and {} is of the other; choose it with "
                "UCX_TCP_AF_PRIO={}",
                address.host(), context_.family() == AF_INET ? "inet6" : "inet");
  }

  template <typename Open>
  Result<std::unique_ptr<Link>> make_link(LinkEvents& sink, std::string peer_name, Open open) {
    auto link = std::make_unique<UcxLink>(agenda_, sink, std::move(peer_name));
    FARBLOCK_TRY(open(*link));
    return std::unique_ptr<Link>(std::move(link));
  }

  bool progress() {
    bool worked = false;
    agenda_.may_deliver = true;
    // By index: a sink may connect, which can add an engine.
    for (std::size_t index = 0; index < agenda_.engines.size(); ++index) {
      worked |= agenda_.engines[index]->progress();
    }
    agenda_.may_deliver = false;
    return worked;
  }

  void on_message(Topic topic, ucp_ep_h sender, Bytes message) override {
    if (topic == Topic::kKnock) {
      door_->on_knock(message);
    } else if (const auto found = agenda_.by_endpoint.find(sender);
               found != agenda_.by_endpoint.end()) {
      found->second->on_message(topic, sender, message);
    }
  }

  const Context& context_;
  Agenda agenda_;
  os::TimerFd timer_;
  bool timer_started_ = false;
  std::shared_ptr<os::Mailbox> mailbox_;
  std::unique_ptr<Engine> engine_;
  std::optional<Door> door_;
};

}  // namespace

Result<std::unique_ptr<ProviderWorker>> create_worker(const Context& context) {
  auto epoll = os::Epoll::create();
  FARBLOCK_TRY(epoll);
  auto timer = os::TimerFd::create();
  FARBLOCK_TRY(timer);
  auto mailbox = os::Mailbox::create();
  FARBLOCK_TRY(mailbox);
  auto worker = std::make_unique<UcxWorker>(context, std::move(*epoll), std::move(*timer),
                                            std::move(*mailbox));
  FARBLOCK_TRY(worker->start());
  return std::unique_ptr<ProviderWorker>(std::move(worker));
}

}  // namespace farblock::fabric::ucx
