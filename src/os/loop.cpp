// Polls the hot sources, and looks at the descriptors of the others now and then.
#include "os/loop.h"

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

}  // namespace

Result<std::unique_ptr<Loop>> Loop::create() {
  auto epoll = Epoll::create();
  FARBLOCK_TRY(epoll);
  auto mailbox = Mailbox::create();
  FARBLOCK_TRY(mailbox);
  FARBLOCK_TRY(epoll->add((*mailbox)->fd(), EPOLLIN, nullptr));
  return std::make_unique<Loop>(std::move(*epoll), std::move(*mailbox));
}

Result<> Loop::watch(Source& source, int fd) {
  FARBLOCK_TRY(epoll_.add(fd, EPOLLIN, &source));
  wake(source);
  return {};
}

Result<> Loop::watch_edges(Source& source, int fd) {
  FARBLOCK_TRY(epoll_.add(fd, EPOLLIN | EPOLLET, &source));
  wake(source);
  return {};
}

void Loop::forget(Source& source) {
  std::replace(hot_.begin(), hot_.end(), &source, static_cast<Source*>(nullptr));
  source.hot_ = false;
}

void Loop::heat(Source& source) {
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
    Source* source = hot_[i];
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
    if (event.data.ptr != nullptr) wake(*static_cast<Source*>(event.data.ptr));
  }
}

void Loop::run() {
  Pacer pacer;
  TimePoint collected = now();
  TimePoint cooled = collected;
  bool busy = false;  // Whether work came in quick succession, so that more is likely.
  while (!stopped_) {
    if (poll_hot()) {
      ++counts_.hits;
      pacer.reset();
    } else if (++counts_.misses; !busy || pacer.miss()) {
      cool(true);
      const TimePoint start = now();
      collect(hot_.empty() ? -1 : 0);
      // A timer's tick or a lone request is not worth polling after.
      busy = now() - start < kCoolEvery;
      pacer.reset();
      continue;
    } else if (counts_.misses % kMissesPerClockRead != 0) {
      continue;
    }
    const TimePoint time = now();
    if (time - collected < kCollectEvery) continue;
    collected = time;
    collect(0);
    if (time - cooled < kCoolEvery) continue;
    cooled = time;
    cool(false);
  }
  stopped_ = false;
}

void Loop::stop() {
  post([this] { stopped_ = true; });
}

Result<std::unique_ptr<LoopThread>> LoopThread::start(const std::string& name,
                                                      std::optional<unsigned> cpu) {
  auto loop = Loop::create();
  FARBLOCK_TRY(loop);
  auto thread = start_thread(name, [running = loop->get()] { running->run(); });
  FARBLOCK_TRY(thread);
  std::unique_ptr<LoopThread> started(new LoopThread);
  started->loop_ = std::move(*loop);
  started->thread_ = std::move(*thread);
  Result<> pinned;
  if (cpu) started->call([&] { pinned = pin_this_thread(*cpu); });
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
