// All that one worker waits for on RDMA: completions, events, and its links' teardowns.
#pragma once

#include <memory>
#include <vector>

#include "net/rdma/device/device_set.h"
#include "net/rdma/device_poll_group.h"
#include "os/intrusive_list.h"
#include "os/memory/placement.h"

namespace farblock::net::rdma {

/// One epoll set, and a poll group for each device that the worker has used. Besides what
/// DevicePollGroup asks of them, its parameters provide these:
///
///   bool Link::advance_teardown()   Takes the next step. False while it waits for the device.
///   std::optional<TimePoint> Link::waits_until()   Empty if that only needs more polls.
///   static Result<std::unique_ptr<Shared>> Shared::create(const ProtectionDomain&, arguments...)
///
/// Thread: its worker's.
template <typename Link, typename Shared>
class EventLoop {
 public:
  using Group = DevicePollGroup<Link, Shared>;

  /// Borrows `devices`. Call start() first.
  explicit EventLoop(const DeviceSet& devices) : devices_(devices) {}
  ~EventLoop() {
    if (mailbox_) mailbox_->close();
  }

  Result<> start() {
    FARBLOCK_TRY(assign(epoll_, os::Epoll::create()));
    FARBLOCK_TRY(assign(timer_, os::TimerFd::create()));
    FARBLOCK_TRY(assign(mailbox_, os::Mailbox::create()));
    FARBLOCK_TRY(timer_events_.emplace(*epoll_, [this] { timer_->clear(); }).start(timer_->fd()));
    return mailbox_events_.emplace(*epoll_, [this] { mailbox_->run(); }).start(mailbox_->fd());
  }

  /// Its tokens are EpollRegistrations.
  [[nodiscard]] const os::Epoll& epoll() const { return *epoll_; }
  [[nodiscard]] const std::shared_ptr<os::Mailbox>& mailbox() const { return mailbox_; }
  [[nodiscard]] std::span<const std::unique_ptr<Group>> groups() const { return groups_; }

  /// `cpu` is the worker's core, if another thread is setting it up.
  Result<Group*> group_for(ibv_context* device, std::optional<unsigned> cpu,
                           const auto&... arguments) {
    const Result<const ProtectionDomain*> pd = devices_.pd_for(device);
    FARBLOCK_TRY(pd);
    for (const auto& group : groups_) {
      if (&group->pd() == *pd) return group.get();
    }
    auto shared = Shared::create(**pd, arguments...);
    FARBLOCK_TRY(shared);
    auto group =
        std::make_unique<Group>(**pd, std::move(*shared), *epoll_, cpu ? cpu : os::pinned_cpu());
    FARBLOCK_TRY(group->start(mailbox_));
    return groups_.emplace_back(std::move(group)).get();
  }

  /// Polling completions costs no system call. Other events do, so a busy worker checks for them
  /// once in each tick of the coarse clock. Returns whether there was any work.
  bool poll() {
    bool worked = false;
    const TimePoint time = os::coarse_now();
    if (events_likely_ || time != last_check_ || !in_teardown.empty()) {
      last_check_ = time;
      events_likely_ = false;
      worked = take_events();
    }
    for (const auto& group : groups_) worked |= group->poll();
    in_teardown.for_each([&](Link& link) { worked |= link.advance_teardown(); });
    return worked;
  }

  /// Returns true if new work will make the epoll set readable, false if there is work already.
  bool arm() {
    events_likely_ = true;
    bool idle = true;
    TimePoint wake = TimePoint::max();
    in_teardown.for_each([&](const Link& link) {
      const std::optional<TimePoint> until = link.waits_until();
      idle = idle && until.has_value();
      wake = std::min(wake, until.value_or(wake));
    });
    for (const auto& group : groups_) idle = idle && group->arm();
    if (idle && wake != TimePoint::max()) timer_->start_once(wake - os::now());
    return idle;
  }

  os::IntrusiveList<Link> in_teardown;

 private:
  static constexpr int kEventsPerPoll = 16;

  /// Takes one event at a time, because a callback may destroy a listener that is ready too.
  bool take_events() {
    for (int count = 0; count < kEventsPerPoll; ++count) {
      epoll_event event{};
      if (epoll_->wait({&event, 1}, 0).empty()) return count > 0;
      static_cast<const EpollRegistration*>(event.data.ptr)->notify();
    }
    events_likely_ = true;
    return true;
  }

  const DeviceSet& devices_;
  std::optional<os::Epoll> epoll_;
  std::optional<os::TimerFd> timer_;
  std::shared_ptr<os::Mailbox> mailbox_;
  std::optional<EpollRegistration> timer_events_;
  std::optional<EpollRegistration> mailbox_events_;
  std::vector<std::unique_ptr<Group>> groups_;
  bool events_likely_ = false;
  TimePoint last_check_;
};

}  // namespace farblock::net::rdma
