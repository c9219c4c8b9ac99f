// The threads behind volume/crew.h.
#include "volume/crew.h"

#include "os/error.h"
#include "os/thread.h"

namespace farblock::volume {

Result<std::unique_ptr<Crew>> Crew::in_parallel(Job job) {
  constexpr std::size_t kMostThreads = 32;
  return start(kMostThreads, std::move(job));
}

Result<std::unique_ptr<Crew>> Crew::in_batches(Job job) { return start(1, std::move(job)); }

Result<std::unique_ptr<Crew>> Crew::start(std::size_t most_threads, Job job) {
  std::unique_ptr<Crew> crew(new Crew(most_threads, std::move(job)));
  FARBLOCK_TRY(crew->add_thread());
  return crew;
}

Crew::~Crew() {
  const std::lock_guard lock(mutex_);
  closing_ = true;
  changed_.notify_all();
}

void Crew::add(Request& request) {
  {
    const std::lock_guard lock(mutex_);
    waiting_.push(request);
  }
  changed_.notify_one();
}

Result<> Crew::add_thread() {
  auto thread = os::start_thread("fb-volume", [this] { serve(); });
  const std::lock_guard lock(mutex_);
  if (!thread) {
    --hired_;
    return fail(thread.error());
  }
  threads_.push_back(std::move(*thread));
  return {};
}

void Crew::serve() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [this] { return closing_ || !waiting_.empty(); });
    if (waiting_.empty()) return;
    RequestList taken;
    if (most_threads_ == 1) {
      std::swap(taken, waiting_);
    } else {
      taken.push(*waiting_.pop());
    }
    const bool needs_spare = ++busy_ == hired_ && hired_ < most_threads_;
    if (needs_spare) ++hired_;
    lock.unlock();
    // Without a spare thread the next request only waits longer.
    if (needs_spare) static_cast<void>(add_thread());
    job_(taken);
    lock.lock();
    --busy_;
  }
}

}  // namespace farblock::volume
