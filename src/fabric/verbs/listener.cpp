// Binding a listener, and sorting out its connect requests.
#include "fabric/verbs/listener.h"

#include "fabric/verbs/domain.h"
#include "fabric/verbs/terms.h"
#include "os/error.h"

namespace farblock::fabric::verbs {
namespace {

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

VerbsListener::VerbsListener(const VerbsDomain& domain, const os::Epoll& epoll, CmId id,
                             OnIncoming on_incoming)
    : domain_(domain),
      on_incoming_(std::move(on_incoming)),
      id_(std::move(id)),
      watcher_(epoll, [this] { take_event(); }) {}

Result<std::unique_ptr<ProviderListener>> VerbsListener::open(const VerbsDomain& domain,
                                                              const os::Epoll& epoll,
                                                              std::optional<os::IpAddress> address,
                                                              OnIncoming on_incoming) {
  if (!address) {
    const Result<os::IpAddress> own = domain.first_address();
    FARBLOCK_TRY(own);
    address = *own;
  }
  Result<CmId> id = listen_on(domain, *address);
  if (!id) return fail(id.error(), "cannot listen on rdma://{}", address->to_string());
  auto made =
      std::make_unique<VerbsListener>(domain, epoll, std::move(*id), std::move(on_incoming));
  FARBLOCK_TRY(made->watcher_.start(made->id_.fd()));
  return made;
}

void VerbsListener::take_event() {
  std::optional<CmEvent> event = id_.next_event();
  if (!event) return;
  const LogCallback& sink = domain_.options().log;
  if (event->type == RDMA_CM_EVENT_DEVICE_REMOVAL) {
    log(sink, LogLevel::kError,
        "no longer listening on rdma://{}: its device was removed; restart once it is back",
        id_.local_address().to_string());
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
  on_incoming_(std::make_unique<VerbsIncoming>(std::move(*id), *hello));
  return {};
}

}  // namespace farblock::fabric::verbs
