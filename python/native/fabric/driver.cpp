#include "driver.h"

#include <fcntl.h>
#include <poll.h>

#include <algorithm>
#include <array>
#include <thread>
#include <utility>

namespace farblock::fabric::python {
namespace {

using std::chrono::microseconds;
using std::chrono::milliseconds;

// The background thread keeps the turn for this long after its last work, so that the library can
// decide whether to spin. Then it sleeps without the turn, which a caller can take at no cost.
constexpr Duration kLinger = microseconds(200);
// While callers poll, the background thread checks on them after pauses that grow. The longest is
// what peers may have to wait when a stream of calls ends.
constexpr Duration kFirstPause = microseconds(50);
constexpr Duration kLongestPause = milliseconds(1);
// Calls that are further apart than this do not serve peers well enough.
constexpr Duration kMaxGapBetweenCalls = microseconds(100);
// After this many pauses within one call, the background thread sleeps until the call ends.
constexpr int kPausesInLongCall = 8;
// An event loop leaves a worker that is still busy after so many polls to the background thread.
constexpr int kPollsForLoop = 16;
constexpr Duration kClosingStep = milliseconds(10);

}  // namespace

Driver::Turn::Turn(Driver& driver) : driver_(driver) {
  // This counts and then reads the flag, and wait_unless_wanted() does the opposite. So at least
  // one of the two sees the other.
  ++driver.callers_;
  if (driver.turn_.try_lock()) return;
  if (driver.in_wait_) driver.post([] {});
  driver.turn_.lock();
}

Driver::Turn::~Turn() {
  driver_.turns_.store(driver_.turns_.load(std::memory_order_relaxed) + 1,
                       std::memory_order_relaxed);
  const bool needed = std::exchange(driver_.needs_background_, false) || driver_.displaced_ != 0;
  const bool urge = --driver_.callers_ == 0 && needed;
  driver_.turn_.unlock();
  if (urge) driver_.urged_ = true;
  // Polling has disarmed the worker, so a thread that sleeps on its descriptor would miss events.
  if (urge || (driver_.asleep_ && driver_.asleep_.exchange(false))) driver_.doorbell_.ring();
}

void Driver::poll() {
  if (worker_) worker_->poll();
}

// Returns false if nothing happened, or if another thread wants the turn.
bool Driver::wait_unless_wanted(Duration limit, unsigned own_callers) {
  in_wait_ = true;
  const bool worked = callers_ == own_callers && worker_ && worker_->wait(limit);
  in_wait_ = false;
  return worked;
}

bool Driver::run(Task& task, Duration limit) {
  Clock::time_point deadline;
  bool displaced = false;
  {
    const Turn turn(*this);
    task.start();
    poll();
    if (task.done()) return true;
    deadline = Clock::now() + limit;
    for (Duration left = limit; left.count() > 0; left = deadline - Clock::now()) {
      const bool worked = wait_unless_wanted(left, 1);
      if (task.done()) return true;
      if (!worked) break;
    }
    displaced = callers_ > 1 && !task.receives();
    if (displaced) ++displaced_;
  }
  const bool done = task.sleep(deadline - Clock::now());
  if (displaced) --displaced_;
  return done;
}

void Driver::arm_for_loop() {
  if (!worker_) return;
  for (int polls = 0; polls < kPollsForLoop; ++polls) {
    if (worker_->arm()) return;
    worker_->poll();
  }
  needs_background_ = true;
}

bool Driver::start(Task& task, std::shared_ptr<Notifier> notifier) {
  const Turn turn(*this);
  task.start();
  poll();
  arm_for_loop();
  if (task.done()) return true;
  task.report_to(std::move(notifier));
  return false;
}

void Driver::pump() {
  if (callers_ != 0 || in_wait_) return;  // Another thread is polling.
  const Turn turn(*this);
  poll();
  arm_for_loop();
}

void Driver::call(const std::function<void()>& work) {
  const Turn turn(*this);
  work();
  poll();
}

void Driver::post(std::function<void()> work) {
  const std::lock_guard lock(worker_mutex_);
  if (worker_) worker_->post(std::move(work));
}

int Driver::duplicate_fd() {
  const std::lock_guard lock(worker_mutex_);
  return worker_ ? fcntl(worker_->fd(), F_DUPFD_CLOEXEC, 0) : -1;
}

void Driver::sleep(std::optional<Duration> limit, int other_fd) {
  std::array<pollfd, 2> fds{{{doorbell_.fd(), POLLIN, 0}, {other_fd, POLLIN, 0}}};
  const timespec pause{0, limit.value_or(Duration()).count()};
  ppoll(fds.data(), fds.size(), limit ? &pause : nullptr, nullptr);
  if (fds[0].revents != 0) doorbell_.clear();
  asleep_ = false;
}

// Returns when callers have stopped polling. It does not watch the worker meanwhile, because every
// answer to a caller would wake this thread too.
void Driver::stand_back(std::uint64_t turns_seen) {
  Duration paused(1);
  int pauses_in_call = 0;
  while (!stopping_ && !urged_.exchange(false)) {
    const std::uint64_t turns_now = turns_;
    const auto turns = static_cast<std::int64_t>(turns_now - std::exchange(turns_seen, turns_now));
    if (callers_ == 0 && turns * kMaxGapBetweenCalls < paused) return;
    pauses_in_call = turns == 0 ? pauses_in_call + 1 : 0;
    if (pauses_in_call < kPausesInLongCall) {
      paused = std::clamp(2 * paused, kFirstPause, kLongestPause);
      sleep(paused);
    } else {
      asleep_ = true;
      if (callers_ != 0) sleep(std::nullopt);
      paused = Duration(1);
    }
  }
}

void Driver::serve() {
  std::uint64_t turns_seen = 0;
  while (!stopping_) {
    stand_back(turns_seen);
    std::unique_lock lock(turn_, std::try_to_lock);
    if (!lock) continue;
    turns_seen = turns_;
    while (!stopping_ && wait_unless_wanted(kLinger, 0)) {
    }
    if (callers_ != 0 || !worker_->arm()) continue;
    asleep_ = true;
    lock.unlock();
    if (!stopping_) sleep(std::nullopt, worker_->fd());
  }
}

void Driver::stop() {
  stopping_ = true;
  doorbell_.ring();
}

bool Driver::poll_until(const std::function<bool()>& finished, Clock::time_point deadline) {
  while (Clock::now() < deadline) {
    if (callers_ != 0) std::this_thread::sleep_for(kFirstPause);  // A mutex is not fair.
    const Turn turn(*this);
    poll();
    if (finished()) return true;
    wait_unless_wanted(kClosingStep, 1);
  }
  return false;
}

void Driver::destroy_worker() {
  std::unique_ptr<Worker> worker;  // Destroyed after the lock has been released.
  const std::lock_guard lock(worker_mutex_);
  worker.swap(worker_);
}

}  // namespace farblock::fabric::python
