// A worker of the verbs provider: one epoll set, and a poll group for each device it has used.
#pragma once

#include <memory>
#include <vector>

#include "fabric/provider.h"
#include "fabric/providers/verbs/device_poll_group.h"
#include "fabric/providers/verbs/domain.h"
#include "fabric/providers/verbs/epoll_registration.h"
#include "os/intrusive_list.h"
#include "os/thread/thread.h"

namespace farblock::fabric::verbs {

class VerbsWorker final : public ProviderWorker {
 public:
  static Result<std::unique_ptr<ProviderWorker>> create(const VerbsDomain& domain);
  VerbsWorker(const VerbsDomain& domain, os::Epoll epoll, os::TimerFd timer,
              std::shared_ptr<os::Mailbox> mailbox);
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
  [[nodiscard]] int fd() const override { return epoll_.fd(); }

  // Its links use these.
  [[nodiscard]] const os::Epoll& epoll() const { return epoll_; }
  [[nodiscard]] const DomainOptions& options() const { return domain_.options(); }
  [[nodiscard]] CookieRegistry& cookies() const { return domain_.cookies(); }
  [[nodiscard]] const std::shared_ptr<os::Mailbox>& mailbox() const { return mailbox_; }
  Result<DevicePollGroup*> group_for(ibv_context* device);
  os::IntrusiveList<VerbsLink> to_flush;
  os::IntrusiveList<VerbsLink> in_teardown;

 private:
  bool take_events();

  const VerbsDomain& domain_;
  os::Epoll epoll_;
  os::TimerFd timer_;
  std::shared_ptr<os::Mailbox> mailbox_;
  EpollRegistration timer_events_{epoll_, [this] { timer_.clear(); }};
  EpollRegistration mailbox_events_{epoll_, [this] { mailbox_->run(); }};
  std::vector<std::unique_ptr<DevicePollGroup>> groups_;
  bool events_likely_ = false;
  TimePoint last_check_;
};

}  // namespace farblock::fabric::verbs
