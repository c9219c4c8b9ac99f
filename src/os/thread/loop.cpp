#include "os/thread/loop.h"

#include <sys/epoll.h>

#include <algorithm>
#include <array>
#include <future>

#include "os/error.h"

namespace farblock::os {
namespace {

// The longest that an armed poller waits while others are being polled.
constexpr Duration kTakeEventsEvery = std::chrono::microseconds(50);
constexpr Duration kArmEvery = std::chrono::milliseconds(1);
constexpr unsigned kMissesPerClockRead = 8;
// With busy polling, idle pollers stay active unless there are so many that they delay the others.
constexpr std::size_t kMaxIdleActivePollers = 16;

}  // namespace

Result<std::unique_ptr<Loop>> Loop::create() {
  auto epoll = Epoll::create();
  FARBLOCK_TRY(epoll);
  auto mailbox = Mailbox::create();
  FARBLOCK_TRY(mailbox);
  FARBLOCK_TRY(epoll->add((*mailbox)->fd(), EPOLLIN, nullptr));
  return std::make_unique<Loop>(std::move(*epoll), std::move(*mailbox));
}

Result<> Loop::watch(Poller& poller, int fd) {
  FARBLOCK_TRY(epoll_.add(fd, EPOLLIN, &poller));
  wake(poller);
  return {};
}

Result<> Loop::watch_edges(Poller& poller, int fd) {
  FARBLOCK_TRY(epoll_.add(fd, EPOLLIN | EPOLLET, &poller));
  wake(poller);
  return {};
}

void Loop::forget(Poller& poller) {
  std::replace(active_.begin(), active_.end(), &poller, static_cast<Poller*>(nullptr));
  poller.active_ = false;
}

void Loop::activate(Poller& poller) {
  poller.active_ = true;
  active_.push_back(&poller);
}

bool Loop::poll_active() {
  bool worked = mailbox_->run();
  for (std::size_t i = 0; i < active_.size(); ++i) {  // By index: a poller may add others.
    if (active_[i] == nullptr || !active_[i]->poll()) continue;
    worked = true;
    if (active_[i] != nullptr) active_[i]->worked_ = true;
  }
  return worked;
}

void Loop::arm_idle(bool even_if_busy) {
  for (std::size_t i = 0; i < active_.size(); ++i) {
    Poller* poller = active_[i];
    if (poller == nullptr) continue;
    const bool idle = !std::exchange(poller->worked_, false) || even_if_busy;
    // arm() may wake or forget the very poller.
    if (idle && poller->arm() && active_[i] != nullptr && !poller->worked_) {
      poller->active_ = false;
      active_[i] = nullptr;
    }
  }
  std::erase(active_, nullptr);
}

void Loop::take_events(int timeout_ms) {
  std::array<epoll_event, 64> events;
  for (const epoll_event& event : epoll_.wait(events, timeout_ms)) {
    if (event.data.ptr != nullptr) wake(*static_cast<Poller*>(event.data.ptr));
  }
}

// Between polls: activates the armed pollers that have work, and arms the idle ones.
void Loop::service_armed(std::size_t max_idle_active) {
  const TimePoint time = now();
  if (time - events_taken_at_ < kTakeEventsEvery) return;
  events_taken_at_ = time;
  take_events(0);
  if (time - armed_at_ < kArmEvery) return;
  armed_at_ = time;
  if (active_.size() > max_idle_active) arm_idle(false);
}

Awaited Loop::awaited() const {
  const auto awaits = [](const Poller* poller) { return poller && poller->awaits_answer(); };
  return std::ranges::any_of(active_, awaits) ? Awaited::kAnswer : Awaited::kRequest;
}

void Loop::run() {
  Waiter waiter;
  std::uint64_t reported = requests_;
  bool waiting = false;
  while (!stopped_) {
    if (poll_active()) {
      ++counts_.hits;
      if (std::exchange(waiting, false)) waiter.end();
      service_armed(0);
      continue;
    }
    ++counts_.misses;
    if (!std::exchange(waiting, true)) {
      waiter.count_requests(requests_ - std::exchange(reported, requests_));
      waiter.begin(awaited());
    }
    if (!waiter.keep_polling()) {
      arm_idle(true);
      take_events(active_.empty() ? -1 : 0);
      events_taken_at_ = armed_at_ = now();
    } else if (counts_.misses % kMissesPerClockRead == 0) {
      service_armed(0);
    }
  }
  stopped_ = false;
}

void Loop::run_busy() {
  while (!stopped_) {
    if (poll_active()) {
      ++counts_.hits;
    } else if (++counts_.misses % kMissesPerClockRead != 0) {
      relax_cpu();
      continue;
    }
    service_armed(kMaxIdleActivePollers);
  }
  stopped_ = false;
}

void Loop::stop() {
  post([this] { stopped_ = true; });
}

Result<std::unique_ptr<LoopThread>> LoopThread::start(const std::string& name,
                                                      const LoopOptions& options) {
  auto loop = Loop::create();
  FARBLOCK_TRY(loop);
  auto thread = start_thread(name, [running = loop->get(), busy = options.busy_poll] {
    busy ? running->run_busy() : running->run();
  });
  FARBLOCK_TRY(thread);
  std::unique_ptr<LoopThread> started(new LoopThread);
  started->loop_ = std::move(*loop);
  started->thread_ = std::move(*thread);
  Result<> pinned;
  if (options.cpu) started->call([&] { pinned = pin_this_thread(*options.cpu); });
  FARBLOCK_TRY(pinned);
  return started;
}

LoopThread::~LoopThread() { loop_->stop(); }

void LoopThread::call(Task task) {
  std::promise<void> done;
  const std::future<void> finished = done.get_future();
  loop_->post([&task, promise = std::move(done)]() mutable {
    task();
    promise.set_value();
  });
  finished.wait();
}

}  // namespace farblock::os
