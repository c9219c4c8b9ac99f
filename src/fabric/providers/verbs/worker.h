// A worker of the verbs provider: it makes links and listeners, and polls them.
#pragma once

#include <memory>

#include "fabric/provider.h"
#include "fabric/providers/verbs/common.h"
#include "fabric/providers/verbs/domain.h"
#include "fabric/providers/verbs/queues/credited_receives.h"
#include "os/intrusive_list.h"
#include "os/thread/thread.h"

namespace farblock::fabric::verbs {

class VerbsLink;
using DevicePollGroup = net::rdma::DevicePollGroup<VerbsLink, CreditedReceives>;

class VerbsWorker final : public ProviderWorker {
 public:
  static Result<std::unique_ptr<ProviderWorker>> create(const VerbsDomain& domain);
  explicit VerbsWorker(const VerbsDomain& domain);
  ~VerbsWorker() override;

  Result<std::unique_ptr<ProviderListener>> listen(const ProviderAddress& address,
                                                   OnIncoming on_incoming) override;
  Result<std::unique_ptr<Link>> connect(const ProviderAddress& address,
                                        const std::optional<os::IpAddress>& source,
                                        LinkEvents& events) override;
  Result<std::unique_ptr<Link>> adopt(std::unique_ptr<Incoming> incoming,
                                      LinkEvents& events) override;
  void submit() override;
  bool poll() override;
  bool arm() override;
  [[nodiscard]] int fd() const override { return epoll().fd(); }

  // Its links use these.
  [[nodiscard]] const os::Epoll& epoll() const { return loop_.epoll(); }
  [[nodiscard]] const DomainOptions& options() const { return domain_.options(); }
  [[nodiscard]] CookieRegistry& cookies() const { return domain_.cookies(); }
  [[nodiscard]] const std::shared_ptr<os::Mailbox>& mailbox() const { return loop_.mailbox(); }
  Result<DevicePollGroup*> group_for(ibv_context* device);
  os::IntrusiveList<VerbsLink>& in_teardown() { return loop_.in_teardown; }
  os::IntrusiveList<VerbsLink> to_flush;

 private:
  const VerbsDomain& domain_;
  net::rdma::EventLoop<VerbsLink, CreditedReceives> loop_;
};

}  // namespace farblock::fabric::verbs
