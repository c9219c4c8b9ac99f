// Polling and sleeping.
#include "fabric/providers/verbs/worker.h"

#include "fabric/providers/verbs/link.h"
#include "fabric/providers/verbs/listener.h"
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
      mailbox_(std::move(mailbox)),
      timer_watcher_(epoll_, [this] { timer_.clear(); }),
      mailbox_watcher_(epoll_, [this] { mailbox_->run(); }) {}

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
  FARBLOCK_TRY(made->timer_watcher_.start(made->timer_.fd()));
  FARBLOCK_TRY(made->mailbox_watcher_.start(made->mailbox_->fd()));
  return made;
}

Result<std::unique_ptr<ProviderListener>> VerbsWorker::listen(const ProviderAddress& place,
                                                              OnIncoming on_incoming) {
  if (!place.path.empty()) return not_an_ip_address();
  return VerbsListener::open(domain_, epoll_, place.ip, std::move(on_incoming));
}

Result<std::unique_ptr<Link>> VerbsWorker::connect(const ProviderAddress& place,
                                                   const std::optional<os::IpAddress>& source,
                                                   LinkEvents& sink) {
  if (!place.ip) return not_an_ip_address();
  Result<CmId> id = CmId::create();
  FARBLOCK_TRY(id);
  auto link = std::make_unique<VerbsLink>(*this, std::move(*id), sink);
  FARBLOCK_TRY(link->connect(*place.ip, source ? source : domain_.source_towards(*place.ip)));
  return link;
}

Result<std::unique_ptr<Link>> VerbsWorker::adopt(std::unique_ptr<Incoming> incoming,
                                                 LinkEvents& sink) {
  auto& request = static_cast<VerbsIncoming&>(*incoming);
  auto link = std::make_unique<VerbsLink>(*this, request.take_id(), sink);
  link->accept(request.hello());
  return link;
}

Result<Hub*> VerbsWorker::hub_for(ibv_context* device) {
  const Result<const Adapter*> adapter = domain_.adapter_for(device);
  FARBLOCK_TRY(adapter);
  for (const auto& hub : hubs_) {
    if (&hub->adapter() == *adapter) return hub.get();
  }
  auto hub = Hub::create(**adapter, options(), epoll_, mailbox_, cpu ? cpu : os::pinned_cpu());
  FARBLOCK_TRY(hub);
  return hubs_.emplace_back(std::move(*hub)).get();
}

void VerbsWorker::submit() {
  to_flush.for_each([](VerbsLink& link) { link.flush(); });
}

/// Completions cost no system call. Other events do, so a busy worker looks for them once in each
/// tick of the coarse clock.
bool VerbsWorker::poll() {
  bool worked = false;
  const TimePoint time = now();
  if (events_likely_ || time != last_look_ || !to_wind_down.empty()) {
    last_look_ = time;
    events_likely_ = false;
    worked = take_events();
  }
  for (const auto& hub : hubs_) worked |= hub->poll();
  to_wind_down.for_each([&](VerbsLink& link) { worked |= link.wind_down(); });
  return worked;
}

/// One at a time, because a callback may destroy a listener that is ready too.
bool VerbsWorker::take_events() {
  for (int count = 0; count < kEventsPerPoll; ++count) {
    epoll_event event{};
    if (epoll_.wait({&event, 1}, 0).empty()) return count > 0;
    static_cast<const Watcher*>(event.data.ptr)->notify();
  }
  events_likely_ = true;
  return true;
}

bool VerbsWorker::arm() {
  events_likely_ = true;
  bool idle = to_flush.empty();
  TimePoint wake = TimePoint::max();
  to_wind_down.for_each([&](const VerbsLink& link) {
    const std::optional<TimePoint> until = link.waits_until();
    idle = idle && until.has_value();
    wake = std::min(wake, until.value_or(wake));
  });
  for (const auto& hub : hubs_) idle = idle && hub->arm();
  if (idle && wake != TimePoint::max()) timer_.start_once(wake - os::now());
  return idle;
}

}  // namespace farblock::fabric::verbs
