#include "fabric/providers/verbs/setup/listener.h"

#include "fabric/providers/verbs/domain.h"
#include "fabric/providers/verbs/setup/negotiated_params.h"
#include "os/error.h"

namespace farblock::fabric::verbs {

VerbsListener::VerbsListener(const VerbsDomain& domain, const os::Epoll& epoll,
                             const os::IpAddress& address, os::TimerFd timer,
                             OnIncoming on_incoming)
    : domain_(domain),
      on_incoming_(std::move(on_incoming)),
      address_(address),
      timer_(std::move(timer)),
      cm_events_(epoll, [this] { take_event(); }),
      timer_events_(epoll, [this] { check_address(); }) {}

Result<> VerbsListener::start() {
  FARBLOCK_TRY(timer_events_.start(timer_.fd()));
  const Result<> listening = listen();
  if (listening) return {};
  return fail(listening.error(), "cannot listen on rdma://{}", address_.to_string());
}

Result<> VerbsListener::listen() {
  Result<CmId> id = CmId::create();
  FARBLOCK_TRY(id);
  FARBLOCK_TRY(id->set_type_of_service(domain_.options().traffic_class));
  FARBLOCK_TRY(id->bind(address_));
  if (ibv_context* device = id->get()->verbs) FARBLOCK_TRY(domain_.pd_for(device));
  FARBLOCK_TRY(id->listen());
  FARBLOCK_TRY(cm_events_.start(id->fd()));
  id_.emplace(std::move(*id));
  address_ = id_->local_address();
  // A wildcard is bound to no device.
  if (id_->get()->verbs != nullptr && domain_.has_several_devices()) {
    timer_.start_periodic(kAddressCheckPeriod);
  } else {
    timer_.stop();
  }
  return {};
}

void VerbsListener::listen_again() {
  cm_events_.stop();
  id_.reset();  // It holds the port.
  const LogCallback& on_log = domain_.options().log;
  if (const Result<> listening = listen(); listening) {
    const ibv_context* device = id_->get()->verbs;
    log(on_log, LogLevel::kInfo, "listening again on rdma://{}, with {}", address_.to_string(),
        device != nullptr ? ibv_get_device_name(device->device) : "every device");
    problem_.clear();
  } else {
    timer_.start_periodic(kAddressCheckPeriod);
    if (std::exchange(problem_, listening.error().message) != listening.error().message) {
      log(on_log, LogLevel::kError, "not listening on rdma://{}, and trying again: {}",
          address_.to_string(), problem_);
    }
  }
}

void VerbsListener::check_address() {
  timer_.clear();
  if (!id_) return listen_again();
  const ibv_context* device = device_of(address_);
  if (device != nullptr && device != id_->get()->verbs) listen_again();
}

void VerbsListener::take_event() {
  std::optional<CmEvent> event = id_->next_event();
  if (!event) return;
  const LogCallback& on_log = domain_.options().log;
  if (event->type == RDMA_CM_EVENT_ADDR_CHANGE) {
    listen_again();
  } else if (event->type == RDMA_CM_EVENT_DEVICE_REMOVAL) {
    log(on_log, LogLevel::kError,
        "the device of rdma://{} was removed; to use it when it is back, restart",
        address_.to_string());
    listen_again();
  } else if (event->type == RDMA_CM_EVENT_CONNECT_REQUEST) {
    const auto peer = os::IpAddress::from(rdma_get_peer_addr(event->requester.get()));
    if (const Result<> admitted = admit(std::move(*event)); !admitted) {
      log(on_log, LogLevel::kWarning, "refused an rdma connection from {}: {}", peer.to_string(),
          admitted.error().message);
    }
  }
}

Result<> VerbsListener::admit(CmEvent request) {
  Result<CmId> id = CmId::take_over(std::move(request.requester));
  FARBLOCK_TRY(id);
  const Result<Hello> hello = parse_hello(request.private_data);
  if (!hello) {
    id->reject(RejectReason::kUnstated);  // The reject names our version.
    return fail(hello.error());
  }
  if (const auto pd = domain_.pd_for(id->get()->verbs); !pd) {
    id->reject(RejectReason::kDevice);
    return fail(pd.error());
  }
  auto incoming = std::make_unique<VerbsIncoming>(std::move(*id), *hello);
  const std::uint64_t cookie = parse_cookie(request.private_data).request;
  if (cookie == 0) {
    on_incoming_(std::move(incoming));
  } else if (!domain_.cookies().consume(cookie, std::move(incoming))) {
    return fail(Errc::kAccessDenied, "it follows no connection on which a key has been proved");
  }
  return {};
}

}  // namespace farblock::fabric::verbs
