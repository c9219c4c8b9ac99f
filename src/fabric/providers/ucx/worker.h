// The provider's worker: it drives UCX for its links and listeners, and lets the thread sleep.
#pragma once

#include <sys/epoll.h>

#include "fabric/providers/host.h"
#include "fabric/providers/ucx/link.h"
#include "fabric/providers/ucx/poll_group.h"
#include "fabric/providers/ucx/setup/socket_listener.h"
#include "fabric/providers/ucx/setup/worker_address_listener.h"
#include "os/error.h"

namespace farblock::fabric::ucx {

// UCX takes some steps of connecting and closing without making its descriptor readable.
inline constexpr Duration kTransitionPollPeriod = std::chrono::milliseconds(10);

// Its address is long, and means nothing to a reader.
inline constexpr const char* kNameOfWorker = "a UCX worker";

/// The context must outlive it. Call start() once, before anything else.
class UcxWorker final : public ProviderWorker, private UcpWorker::AmHandler {
 public:
  UcxWorker(const Context& context, os::Epoll epoll, os::TimerFd timer,
            std::shared_ptr<os::Mailbox> mailbox)
      : context_(context),
        group_{counters, std::move(epoll)},
        timer_(std::move(timer)),
        mailbox_(std::move(mailbox)) {}
  ~UcxWorker() override { mailbox_->close(); }

  Result<> start() {
    FARBLOCK_TRY(assign(ucp_worker_, UcpWorker::create(context_, *this)));
    group_.ucp_workers.push_back(ucp_worker_.get());
    address_listener_.emplace(*ucp_worker_, mailbox_);
    for (const int source : {ucp_worker_->fd(), timer_.fd(), mailbox_->fd()}) {
      FARBLOCK_TRY(group_.epoll.add(source, EPOLLIN, nullptr));
    }
    return {};
  }

  Result<std::unique_ptr<ProviderListener>> listen(const ProviderAddress& address,
                                                   OnIncoming on_incoming) override {
    if (address.ip) {
      FARBLOCK_TRY(check_address(*address.ip));
      auto listener = listen_on_socket(*ucp_worker_, mailbox_, *address.ip, std::move(on_incoming));
      if (!listener) {
        return fail(listener.error(), "cannot listen on ucx://{}", address.ip->to_string());
      }
      return listener;
    }
    if (address.path.empty()) return address_listener_->listen(std::move(on_incoming));
    return fail(Errc::kInvalidArgument,
                "a worker address cannot be chosen; write ucx://HOST[:PORT]");
  }

  Result<std::unique_ptr<Link>> connect(const ProviderAddress& address,
                                        const std::optional<os::IpAddress>& source,
                                        LinkEvents& events) override {
    if (address.ip) {
      FARBLOCK_TRY(check_address(*address.ip));
      // UCX finds its device by this address. Without one it stays silent until the deadline.
      if (source && !source->is_wildcard() && interface_with(*source).empty()) {
        return fail(Errc::kNotFound,
                    "cannot connect from {}: UCX needs an interface's own address; choose one that "
                    "`ip address` lists",
                    source->host());
      }
      return make_link(events, address.ip->to_string(), [&](UcxLink& link) {
        return link.connect(*ucp_worker_, *address.ip, source);
      });
    }
    const std::vector<std::byte> blob = from_hex(address.path);
    const std::optional<CheckedBlob> listener = unpack_blob(kAddressLabel, blob);
    if (!listener) {
      return fail(
          Errc::kInvalidArgument,
          "the worker address is cut short or altered; pass on the listener's whole address");
    }
    return make_link(events, kNameOfWorker,
                     [&](UcxLink& link) { return link.connect_to_worker(context_, *listener); });
  }

  Result<std::unique_ptr<Link>> adopt(std::unique_ptr<Incoming> incoming,
                                      LinkEvents& events) override {
    if (auto* client = dynamic_cast<AddressIncoming*>(incoming.get())) {
      return make_link(events, kNameOfWorker, [&](UcxLink& link) {
        return link.accept_from_worker(*ucp_worker_, client->take());
      });
    }
    auto& waiting = static_cast<SocketIncoming&>(*incoming);
    return make_link(events, waiting.peer_name(), [&](UcxLink& link) {
      return waiting.take(
          [&](ucp_conn_request_h request) { return link.accept(*ucp_worker_, request); });
    });
  }

  void submit() override {
    group_.to_submit.drain([](UcxLink& link) { link.submit(); });
  }

  bool poll() override {
    if (std::exchange(timer_started_, false)) timer_.stop();
    bool worked = progress();
    group_.idle = !worked;
    if (mailbox_->run()) {
      worked = true;
      group_.idle = false;
    }
    worked |= !group_.changed.empty();
    group_.changed.drain([](UcxLink& link) { link.handle_changes(); });
    group_.in_transition.drain([&](UcxLink& link) { worked |= link.poll_transition(); });
    return worked;
  }

  bool arm() override {
    if (!group_.idle || !group_.changed.empty()) return false;
    for (UcpWorker* ucp_worker : group_.ucp_workers) {
      if (!ucp_worker->arm()) return false;
    }
    if (!group_.in_transition.empty()) {
      timer_.start_once(kTransitionPollPeriod);
      timer_started_ = true;
    }
    return true;
  }

  [[nodiscard]] int fd() const override { return group_.epoll.fd(); }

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

  Result<std::unique_ptr<Link>> make_link(LinkEvents& events, std::string peer_name, auto open) {
    auto link = std::make_unique<UcxLink>(group_, events, std::move(peer_name));
    FARBLOCK_TRY(open(*link));
    return std::unique_ptr<Link>(std::move(link));
  }

  bool progress() {
    bool worked = false;
    group_.may_deliver = true;
    // By index, because the core may connect from a callback, which can add a UCP worker.
    for (std::size_t index = 0; index < group_.ucp_workers.size(); ++index) {
      worked |= group_.ucp_workers[index]->progress();
    }
    group_.may_deliver = false;
    return worked;
  }

  void on_message(AmId am_id, ucp_ep_h sender, Bytes message) override {
    if (am_id == AmId::kConnectRequest) {
      address_listener_->on_connect_request(message);
    } else if (const auto found = group_.by_endpoint.find(sender);
               found != group_.by_endpoint.end()) {
      found->second->on_message(am_id, sender, message);
    }
  }

  const Context& context_;
  PollGroup group_;
  os::TimerFd timer_;
  bool timer_started_ = false;
  std::shared_ptr<os::Mailbox> mailbox_;
  std::unique_ptr<UcpWorker> ucp_worker_;
  std::optional<WorkerAddressListener> address_listener_;
};

}  // namespace farblock::fabric::ucx
