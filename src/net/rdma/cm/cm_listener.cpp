#include "net/rdma/cm/cm_listener.h"

#include "os/error.h"

namespace farblock::net::rdma {

CmListener::CmListener(const DeviceSet& devices, const os::Epoll& epoll, std::string scheme,
                       const os::IpAddress& address, Admit admit)
    : devices_(devices),
      scheme_(std::move(scheme)),
      admit_(std::move(admit)),
      address_(address),
      cm_events_(epoll, [this] { take_event(); }),
      timer_events_(epoll, [this] { check_address(); }) {}

std::string CmListener::name() const {
  return fmt::format("{}://{}", scheme_, address_.to_string());
}

Result<> CmListener::start() {
  FARBLOCK_TRY(assign(timer_, os::TimerFd::create()));
  FARBLOCK_TRY(timer_events_.start(timer_->fd()));
  const Result<> listening = listen();
  if (listening) return {};
  return fail(listening.error(), "cannot listen on {}", name());
}

Result<> CmListener::listen() {
  Result<CmId> id = CmId::create();
  FARBLOCK_TRY(id);
  FARBLOCK_TRY(id->set_type_of_service(devices_.options().traffic_class));
  FARBLOCK_TRY(id->bind(address_));
  if (ibv_context* device = id->get()->verbs) FARBLOCK_TRY(devices_.pd_for(device));
  FARBLOCK_TRY(id->listen());
  FARBLOCK_TRY(cm_events_.start(id->fd()));
  id_.emplace(std::move(*id));
  address_ = id_->local_address();
  // A wildcard is bound to no device.
  if (id_->get()->verbs != nullptr && devices_.pds().size() > 1) {
    timer_->start_periodic(kAddressCheckPeriod);
  } else {
    timer_->stop();
  }
  return {};
}

void CmListener::listen_again() {
  cm_events_.stop();
  id_.reset();  // It holds the port.
  const LogCallback& on_log = devices_.options().log;
  if (const Result<> listening = listen(); listening) {
    const ibv_context* device = id_->get()->verbs;
    log(on_log, LogLevel::kInfo, "listening again on {}, with {}", name(),
        device != nullptr ? ibv_get_device_name(device->device) : "every device");
    problem_.clear();
  } else {
    timer_->start_periodic(kAddressCheckPeriod);
    if (std::exchange(problem_, listening.error().message) != listening.error().message) {
      log(on_log, LogLevel::kError, "not listening on {}, and trying again: {}", name(), problem_);
    }
  }
}

void CmListener::check_address() {
  timer_->clear();
  if (!id_) return listen_again();
  const ibv_context* device = device_of(address_);
  if (device != nullptr && device != id_->get()->verbs) listen_again();
}

void CmListener::take_event() {
  std::optional<CmEvent> event = id_->next_event();
  if (!event) return;
  const LogCallback& on_log = devices_.options().log;
  if (event->type == RDMA_CM_EVENT_ADDR_CHANGE) {
    listen_again();
  } else if (event->type == RDMA_CM_EVENT_DEVICE_REMOVAL) {
    log(on_log, LogLevel::kError,
        "the device of {} was removed; to use it when it is back, restart", name());
    listen_again();
  } else if (event->type == RDMA_CM_EVENT_CONNECT_REQUEST) {
    const auto peer = os::IpAddress::from(rdma_get_peer_addr(event->requester.get()));
    if (const Result<> admitted = admit_(std::move(*event));
        !admitted && refusals_.admit(os::now())) {
      log(on_log, LogLevel::kWarning, "refused an {} connection from {}: {}", scheme_,
          peer.to_string(), admitted.error().message);
    }
  }
}

}  // namespace farblock::net::rdma
