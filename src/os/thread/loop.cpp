// Polls the hot sources, and looks at the descriptors of the others now and then.
#include "os/thread/loop.h"

#include <sys/epoll.h>

#include <algorithm>
#include <array>
#include <future>

#include "os/error.h"

namespace farblock::os {
namespace {

// The longest that a source which was left alone waits while others are being polled.
constexpr Duration kCollectEvery = std::chrono::microseconds(50);
constexpr Duration kCoolEvery = std::chrono::milliseconds(1);
constexpr unsigned kMissesPerClockRead = 8;
// With busy polling, idle sources stay hot unless there are so many that they delay the others.
constexpr std::size_t kMaxIdleHotSources = 16;

}  // namespace

Result<std::unique_ptr<Loop>> Loop::create() {
  auto epoll = Epoll::create();
  FARBLOCK_TRY(epoll);
  auto mailbox = Mailbox::create();
  FARBLOCK_TRY(mailbox);
  FARBLOCK_TRY(epoll->add((*mailbox)->fd(), EPOLLIN, nullptr));
  return std::make_unique<Loop>(std::move(*epoll), std::move(*mailbox));
}

Result<> Loop::watch(Poller& source, int fd) {
  FARBLOCK_TRY(epoll_.add(fd, EPOLLIN, &source));
  wake(source);
  return {};
}

Result<> Loop::watch_edges(Poller& source, int fd) {
  FARBLOCK_TRY(epoll_.add(fd, EPOLLIN | EPOLLET, &source));
  wake(source);
  return {};
}

void Loop::forget(Poller& source) {
  std::replace(hot_.begin(), hot_.end(), &source, static_cast<Poller*>(nullptr));
  source.hot_ = false;
}

void Loop::heat(Poller& source) {
  source.hot_ = true;
  hot_.push_back(&source);
}

bool Loop::poll_hot() {
  bool worked = mailbox_->run();
  for (std::size_t i = 0; i < hot_.size(); ++i) {  // By index: a source may add others.
    if (hot_[i] == nullptr || !hot_[i]->poll()) continue;
    worked = true;
    if (hot_[i] != nullptr) hot_[i]->worked_ = true;
  }
  return worked;
}

void Loop::cool(bool even_busy) {
  for (std::size_t i = 0; i < hot_.size(); ++i) {
    Poller* source = hot_[i];
    if (source == nullptr) continue;
    const bool idle = !std::exchange(source->worked_, false) || even_busy;
    // arm() may wake or forget the very source.
    if (idle && source->arm() && hot_[i] != nullptr && !source->worked_) {
      source->hot_ = false;
      hot_[i] = nullptr;
    }
  }
  std::erase(hot_, nullptr);
}

void Loop::collect(int timeout_ms) {
  std::array<epoll_event, 64> events;
  for (const epoll_event& event : epoll_.wait(events, timeout_ms)) {
    if (event.data.ptr != nullptr) wake(*static_cast<Poller*>(event.data.ptr));
  }
}

// Between polls: hears from the sources that were left alone, and leaves idle ones alone.
void Loop::attend_to_others(std::size_t most_idle_hot) {
  const TimePoint time = now();
  if (time - collected_ < kCollectEvery) return;
  collected_ = time;
  collect(0);
  if (time - cooled_ < kCoolEvery) return;
  cooled_ = time;
  if (hot_.size() > most_idle_hot) cool(false);
}

Awaited Loop::awaited() const {
  const auto awaits = [](const Poller* source) { return source && source->awaits_answer(); };
  return std::ranges::any_of(hot_, awaits) ? Awaited::kAnswer : Awaited::kRequest;
}

void Loop::run() {
  Waiter waiter;
  bool waiting = false;
  while (!stopped_) {
    if (poll_hot()) {
      ++counts_.hits;
      if (std::exchange(waiting, false)) waiter.end();
      attend_to_others(0);
      continue;
    }
    ++counts_.misses;
    if (!std::exchange(waiting, true)) waiter.begin(awaited());
    if (!waiter.keep_polling()) {
      cool(true);
      collect(hot_.empty() ? -1 : 0);
      collected_ = cooled_ = now();
    } else if (counts_.misses % kMissesPerClockRead == 0) {
      attend_to_others(0);
    }
  }
  stopped_ = false;
}

void Loop::run_busy() {
  while (!stopped_) {
    if (poll_hot()) {
      ++counts_.hits;
    } else if (++counts_.misses % kMissesPerClockRead != 0) {
      relax_cpu();
      continue;
    }
    attend_to_others(kMaxIdleHotSources);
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
