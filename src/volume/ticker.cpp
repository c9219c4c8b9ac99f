// The thread behind volume/ticker.h, which lives while any ticker does.
#include "volume/ticker.h"

#include <condition_variable>
#include <mutex>

#include "os/error.h"
#include "os/thread/thread.h"

namespace farblock::volume {

struct Ticker::Thread {
  ~Thread() {
    const std::lock_guard lock(mutex);
    ending = true;
    woken.notify_one();
  }

  void run() {
    std::unique_lock lock(mutex);
    while (!woken.wait_for(lock, std::chrono::seconds(1), [this] { return ending; })) {
      for (const auto& tick : ticks) tick();
    }
  }

  std::mutex mutex;
  std::condition_variable woken;
  std::list<std::function<void()>> ticks;
  bool ending = false;
  std::jthread thread;
};

Result<std::unique_ptr<Ticker>> Ticker::start(std::function<void()> tick) {
  static std::mutex mutex;
  static std::weak_ptr<Thread> current;
  const std::lock_guard lock(mutex);
  std::shared_ptr<Thread> shared = current.lock();
  if (!shared) {
    shared = std::make_shared<Thread>();
    auto thread = os::start_thread("fb-watch", [self = shared.get()] { self->run(); });
    FARBLOCK_TRY(thread);
    shared->thread = std::move(*thread);
    current = shared;
  }
  return std::unique_ptr<Ticker>(new Ticker(std::move(shared), std::move(tick)));
}

Ticker::Ticker(std::shared_ptr<Thread> thread, std::function<void()> tick)
    : thread_(std::move(thread)) {
  const std::lock_guard lock(thread_->mutex);
  entry_ = thread_->ticks.insert(thread_->ticks.end(), std::move(tick));
}

Ticker::~Ticker() {
  const std::lock_guard lock(thread_->mutex);
  thread_->ticks.erase(entry_);
}

}  // namespace farblock::volume
