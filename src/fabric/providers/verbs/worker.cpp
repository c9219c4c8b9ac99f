#include "fabric/providers/verbs/worker.h"

#include "fabric/providers/verbs/link.h"
#include "fabric/providers/verbs/setup/listener.h"
#include "os/error.h"
#include "os/memory/placement.h"

namespace farblock::fabric::verbs {
namespace {

constexpr int kEventsPerPoll = 16;

Failure not_an_ip_address() {
  return fail(Errc::kInvalidArgument, "an rdma address needs a host; write rdma://HOST[:PORT]");
}

}  // namespace

VerbsWorker::VerbsWorker(const VerbsDomain& domain, os::Epoll epoll, os::TimerFd timer,
                         std::shared_ptr<os::Mailbox> mailbox)
    : domain_(domain),
      epoll_(std::move(epoll)),
      timer_(std::move(timer)),
      mailbox_(std::move(mailbox)) {}

VerbsWorker::~VerbsWorker() { mailbox_->close(); }

Result<std::unique_ptr<ProviderWorker>> VerbsWorker::create(const VerbsDomain& domain) {
  auto epoll = os::Epoll::create();
  FARBLOCK_TRY(epoll);
  auto timer = os::TimerFd::create();
  FARBLOCK_TRY(timer);
  auto mailbox = os::Mailbox::create();
  FARBLOCK_TRY(mailbox);
  auto made = std::make_unique<VerbsWorker>(domain, std::move(*epoll), std::move(*timer),
                                            std::move(*mailbox));
  FARBLOCK_TRY(made->timer_events_.start(made->timer_.fd()));
  FARBLOCK_TRY(made->mailbox_events_.start(made->mailbox_->fd()));
  return made;
}

Result<std::unique_ptr<ProviderListener>> VerbsWorker::listen(const ProviderAddress& address,
                                                              OnIncoming on_incoming) {
  if (!address.path.empty()) return not_an_ip_address();
  const Result<os::IpAddress> ip = address.ip ? *address.ip : domain_.first_address();
  FARBLOCK_TRY(ip);
  Result<os::TimerFd> timer = os::TimerFd::create();
  FARBLOCK_TRY(timer);
  auto listener = std::make_unique<VerbsListener>(domain_, epoll_, *ip, std::move(*timer),
                                                  std::move(on_incoming));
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
  const Result<const ProtectionDomain*> pd = domain_.pd_for(device);
  FARBLOCK_TRY(pd);
  for (const auto& group : groups_) {
    if (&group->pd() == *pd) return group.get();
  }
  auto group =
      std::make_unique<DevicePollGroup>(**pd, options(), epoll_, cpu ? cpu : os::pinned_cpu());
  FARBLOCK_TRY(group->start(mailbox_));
  return groups_.emplace_back(std::move(group)).get();
}

void VerbsWorker::submit() {
  to_flush.for_each([](VerbsLink& link) { link.flush(); });
}

/// Polling completions costs no system call. Other events do, so a busy worker checks for them once
/// in each tick of the coarse clock.
bool VerbsWorker::poll() {
  bool worked = false;
  const TimePoint time = now();
  if (events_likely_ || time != last_check_ || !in_teardown.empty()) {
    last_check_ = time;
    events_likely_ = false;
    worked = take_events();
  }
  for (const auto& group : groups_) worked |= group->poll();
  in_teardown.for_each([&](VerbsLink& link) { worked |= link.advance_teardown(); });
  return worked;
}

/// Takes one event at a time, because a callback may destroy a listener that is ready too.
bool VerbsWorker::take_events() {
  for (int count = 0; count < kEventsPerPoll; ++count) {
    epoll_event event{};
    if (epoll_.wait({&event, 1}, 0).empty()) return count > 0;
    static_cast<const EpollRegistration*>(event.data.ptr)->notify();
  }
  events_likely_ = true;
  return true;
}

bool VerbsWorker::arm() {
  events_likely_ = true;
  bool idle = to_flush.empty();
  TimePoint wake = TimePoint::max();
  in_teardown.for_each([&](const VerbsLink& link) {
    const std::optional<TimePoint> until = link.waits_until();
    idle = idle && until.has_value();
    wake = std::min(wake, until.value_or(wake));
  });
  for (const auto& group : groups_) idle = idle && group->arm();
  if (idle && wake != TimePoint::max()) timer_.start_once(wake - os::now());
  return idle;
}

}  // namespace farblock::fabric::verbs
