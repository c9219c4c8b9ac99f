// Binding a listener, following its address from device to device, and sorting out its connect
// requests.
#include "fabric/providers/verbs/listener.h"

#include "fabric/providers/verbs/domain.h"
#include "fabric/providers/verbs/negotiated_params.h"
#include "os/error.h"

namespace farblock::fabric::verbs {
namespace {

/// The kernel reports a bond's failover only if the hardware address changes, and may do so before
/// it has moved the IP address to the other device. So a listener also looks for itself.
constexpr Duration kLookForAddressEvery = std::chrono::milliseconds(500);

Result<CmId> listen_on(const VerbsDomain& domain, const os::IpAddress& address) {
  Result<CmId> id = CmId::create();
  FARBLOCK_TRY(id);
  if (const auto value = domain.options().traffic_class) {
    FARBLOCK_TRY(id->set_type_of_service(*value));
  }
  FARBLOCK_TRY(id->bind(address));
  if (ibv_context* device = id->get()->verbs) FARBLOCK_TRY(domain.adapter_for(device));
  FARBLOCK_TRY(id->listen());
  return id;
}

}  // namespace

VerbsListener::VerbsListener(const VerbsDomain& domain, const os::Epoll& epoll,
                             const os::IpAddress& address, os::TimerFd timer,
                             OnIncoming on_incoming)
    : domain_(domain),
      on_incoming_(std::move(on_incoming)),
      address_(address),
      timer_(std::move(timer)),
      watcher_(epoll, [this] { take_event(); }),
      timer_watcher_(epoll, [this] { look_for_address(); }) {}

Result<std::unique_ptr<ProviderListener>> VerbsListener::open(const VerbsDomain& domain,
                                                              const os::Epoll& epoll,
                                                              std::optional<os::IpAddress> address,
                                                              OnIncoming on_incoming) {
  if (!address) {
    const Result<os::IpAddress> own = domain.first_address();
    FARBLOCK_TRY(own);
    address = *own;
  }
  Result<os::TimerFd> timer = os::TimerFd::create();
  FARBLOCK_TRY(timer);
  auto made = std::make_unique<VerbsListener>(domain, epoll, *address, std::move(*timer),
                                              std::move(on_incoming));
  FARBLOCK_TRY(made->timer_watcher_.start(made->timer_.fd()));
  if (const Result<> listening = made->listen(); !listening) {
    return fail(listening.error(), "cannot listen on rdma://{}", address->to_string());
  }
  return made;
}

Result<> VerbsListener::listen() {
  Result<CmId> id = listen_on(domain_, address_);
  FARBLOCK_TRY(id);
  FARBLOCK_TRY(watcher_.start(id->fd()));
  id_.emplace(std::move(*id));
  address_ = id_->local_address();
  // A wildcard is bound to no device.
  if (id_->get()->verbs != nullptr && domain_.has_several_devices()) {
    timer_.start_periodic(kLookForAddressEvery);
  } else {
    timer_.stop();
  }
  return {};
}

void VerbsListener::listen_again() {
  watcher_.stop();
  id_.reset();  // It holds the port.
  const LogCallback& sink = domain_.options().log;
  if (const Result<> listening = listen(); listening) {
    const ibv_context* device = id_->get()->verbs;
    log(sink, LogLevel::kInfo, "listening again on rdma://{}, with {}", address_.to_string(),
        device != nullptr ? ibv_get_device_name(device->device) : "every device");
    problem_.clear();
  } else {
    timer_.start_periodic(kLookForAddressEvery);
    if (std::exchange(problem_, listening.error().message) != listening.error().message) {
      log(sink, LogLevel::kError, "not listening on rdma://{}, and trying again: {}",
          address_.to_string(), problem_);
    }
  }
}

void VerbsListener::look_for_address() {
  timer_.clear();
  if (!id_) return listen_again();
  const ibv_context* device = device_of(address_);
  if (device != nullptr && device != id_->get()->verbs) listen_again();
}

void VerbsListener::take_event() {
  std::optional<CmEvent> event = id_->next_event();
  if (!event) return;
  const LogCallback& sink = domain_.options().log;
  if (event->type == RDMA_CM_EVENT_ADDR_CHANGE) {
    listen_again();
  } else if (event->type == RDMA_CM_EVENT_DEVICE_REMOVAL) {
    log(sink, LogLevel::kError,
        "the device of rdma://{} was removed; to use it when it is back, restart",
        address_.to_string());
    listen_again();
  } else if (event->type == RDMA_CM_EVENT_CONNECT_REQUEST) {
    const auto peer = os::IpAddress::from(rdma_get_peer_addr(event->requester.get()));
    if (const Result<> admitted = admit(std::move(*event)); !admitted) {
      log(sink, LogLevel::kWarning, "refused an rdma connection from {}: {}", peer.to_string(),
          admitted.error().message);
    }
  }
}

Result<> VerbsListener::admit(CmEvent request) {
  Result<CmId> id = CmId::take_over(std::move(request.requester));
  FARBLOCK_TRY(id);
  const Result<Hello> hello = parse_hello(request.private_data);
  if (!hello) {
    id->reject(Refusal::kUnstated);  // The reject names our version.
    return fail(hello.error());
  }
  if (const auto adapter = domain_.adapter_for(id->get()->verbs); !adapter) {
    id->reject(Refusal::kDevice);
    return fail(adapter.error());
  }
  auto incoming = std::make_unique<VerbsIncoming>(std::move(*id), *hello);
  const std::uint64_t ticket = parse_ticket(request.private_data).request;
  if (ticket == 0) {
    on_incoming_(std::move(incoming));
  } else if (!domain_.tickets().redeem(ticket, std::move(incoming))) {
    return fail(Errc::kAccessDenied, "it follows no connection on which a key has been proved");
  }
  return {};
}

}  // namespace farblock::fabric::verbs
