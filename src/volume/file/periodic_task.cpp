#include "volume/file/periodic_task.h"

#include <condition_variable>
#include <mutex>

#include "os/error.h"
#include "os/thread/thread.h"

namespace farblock::volume {

struct PeriodicTask::Thread {
  ~Thread() {
    const std::lock_guard lock(mutex);
    ending = true;
    woken.notify_one();
  }

  void run() {
    std::unique_lock lock(mutex);
    while (!woken.wait_for(lock, std::chrono::seconds(1), [this] { return ending; })) {
      tasks.for_each([](const PeriodicTask& task) { task.tick_(); });
    }
  }

  std::mutex mutex;
  std::condition_variable woken;
  os::IntrusiveList<PeriodicTask> tasks;
  bool ending = false;
  std::jthread thread;
};

Result<> PeriodicTask::start(std::function<void()> tick) {
  static std::mutex mutex;
  static std::weak_ptr<Thread> current;
  const std::lock_guard lock(mutex);
  std::shared_ptr<Thread> shared = current.lock();
  if (!shared) {
    shared = std::make_shared<Thread>();
    FARBLOCK_TRY(assign(shared->thread,
                        os::start_thread("fb-watch", [self = shared.get()] { self->run(); })));
    current = shared;
  }
  thread_ = std::move(shared);
  tick_ = std::move(tick);
  const std::lock_guard tasks_lock(thread_->mutex);
  thread_->tasks.add(entry_);
  return {};
}

void PeriodicTask::stop() {
  const std::shared_ptr<Thread> shared = std::move(thread_);
  if (!shared) return;
  const std::lock_guard lock(shared->mutex);
  entry_.unlink();
}

}  // namespace farblock::volume
