#include "fabric/providers/verbs/worker.h"

#include "fabric/providers/verbs/link.h"
#include "fabric/providers/verbs/setup/listener.h"
#include "os/error.h"

namespace farblock::fabric::verbs {
namespace {

Failure not_an_ip_address() {
  return fail(Errc::kInvalidArgument, "an rdma address needs a host; write rdma://HOST[:PORT]");
}

}  // namespace

VerbsWorker::VerbsWorker(const VerbsDomain& domain) : domain_(domain), loop_(domain.devices()) {}

VerbsWorker::~VerbsWorker() = default;

Result<std::unique_ptr<ProviderWorker>> VerbsWorker::create(const VerbsDomain& domain) {
  auto made = std::make_unique<VerbsWorker>(domain);
  FARBLOCK_TRY(made->loop_.start());
  return made;
}

Result<std::unique_ptr<ProviderListener>> VerbsWorker::listen(const ProviderAddress& address,
                                                              OnIncoming on_incoming) {
  if (!address.path.empty()) return not_an_ip_address();
  const Result<os::IpAddress> ip = address.ip ? *address.ip : domain_.first_address();
  FARBLOCK_TRY(ip);
  auto listener = std::make_unique<VerbsListener>(domain_, epoll(), *ip, std::move(on_incoming));
  FARBLOCK_TRY(listener->start());
  return listener;
}

Result<std::unique_ptr<Link>> VerbsWorker::connect(const ProviderAddress& address,
                                                   const std::optional<os::IpAddress>& source,
                                                   LinkEvents& events) {
  if (!address.ip) return not_an_ip_address();
  Result<CmId> id = CmId::create();
  FARBLOCK_TRY(id);
  auto link = std::make_unique<VerbsLink>(*this, std::move(*id), events);
  FARBLOCK_TRY(link->connect(*address.ip, source ? source : domain_.source_towards(*address.ip)));
  return link;
}

Result<std::unique_ptr<Link>> VerbsWorker::adopt(std::unique_ptr<Incoming> incoming,
                                                 LinkEvents& events) {
  auto& request = static_cast<VerbsIncoming&>(*incoming);
  auto link = std::make_unique<VerbsLink>(*this, request.take_id(), events);
  link->accept(request.hello());
  return link;
}

Result<DevicePollGroup*> VerbsWorker::group_for(ibv_context* device) {
  return loop_.group_for(device, cpu, options());
}

void VerbsWorker::submit() {
  to_flush.for_each([](VerbsLink& link) { link.flush(); });
}

bool VerbsWorker::poll() { return loop_.poll(); }

bool VerbsWorker::arm() { return to_flush.empty() && loop_.arm(); }

}  // namespace farblock::fabric::verbs
