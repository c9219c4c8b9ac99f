#include "fabric/providers/verbs/setup/listener.h"

#include "fabric/providers/verbs/domain.h"
#include "fabric/providers/verbs/setup/negotiated_params.h"
#include "os/error.h"

namespace farblock::fabric::verbs {

VerbsListener::VerbsListener(const VerbsDomain& domain, const os::Epoll& epoll,
                             const os::IpAddress& address, OnIncoming on_incoming)
    : domain_(domain),
      on_incoming_(std::move(on_incoming)),
      listener_(domain.devices(), epoll, "rdma", address,
                [this](CmEvent request) { return admit(std::move(request)); }) {}

Result<> VerbsListener::admit(CmEvent request) {
  Result<CmId> id = CmId::take_over(std::move(request.requester),
                                    bytes_of(rejection(RejectReason::kNoResources)));
  FARBLOCK_TRY(id);
  const Result<Hello> hello = parse_hello(request.private_data);
  if (!hello) {
    id->reject(bytes_of(rejection(RejectReason::kUnstated)));  // The reject names our version.
    return fail(hello.error());
  }
  if (const auto pd = domain_.devices().pd_for(id->get()->verbs); !pd) {
    id->reject(bytes_of(rejection(RejectReason::kDevice)));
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
