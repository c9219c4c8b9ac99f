#include "os/thread/thread.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <condition_variable>
#include <csignal>
#include <deque>
#include <system_error>

#include "os/error.h"
#include "os/process/fork.h"

namespace farblock::os {
namespace {

class BackgroundPool {
 public:
  Result<> run(Task task) {
    const std::lock_guard lock(mutex_);
    if (idle_ <= tasks_.size() && threads_ < kMaxThreads) {
      auto thread = start_thread("fb-background", [this] { serve(); });
      if (thread) {
        thread->detach();
        ++threads_;
      } else if (threads_ == 0) {
        return fail(thread.error());
      }
    }
    tasks_.push_back(std::move(task));
    arrived_.notify_one();
    return {};
  }

 private:
  static constexpr std::size_t kMaxThreads = 256;
  static constexpr std::chrono::milliseconds kLinger{500};

  void serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      ++idle_;
      const bool found = arrived_.wait_for(lock, kLinger, [this] { return !tasks_.empty(); });
      --idle_;
      if (!found) break;
      Task task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      task();
      task = {};
      lock.lock();
    }
    --threads_;
  }

  std::mutex mutex_;
  std::condition_variable arrived_;
  std::deque<Task> tasks_;
  std::size_t idle_ = 0;
  std::size_t threads_ = 0;
};

}  // namespace

Result<std::jthread> start_thread(const std::string& name, Task body) {
  sigset_t blocked;
  sigset_t before;
  sigfillset(&blocked);
  // A fault that is blocked kills the process without running its handler.
  for (const int fault : {SIGBUS, SIGSEGV, SIGILL, SIGFPE, SIGSYS}) sigdelset(&blocked, fault);
  pthread_sigmask(SIG_SETMASK, &blocked, &before);
  Result<std::jthread> thread;
  try {
    thread = std::jthread([short_name = name.substr(0, 15), run = std::move(body)] {
      pthread_setname_np(pthread_self(), short_name.c_str());
      run();
    });
  } catch (const std::system_error& error) {
    thread = fail(Errc::kNoResources, "cannot start a thread: {}; check `ulimit -u`", error.what());
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  return thread;
}

std::vector<unsigned> usable_cpus() {
  cpu_set_t set;
  CPU_ZERO(&set);
  sched_getaffinity(0, sizeof(set), &set);
  std::vector<unsigned> cpus;
  for (unsigned cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &set)) cpus.push_back(cpu);
  }
  return cpus;
}

Result<> check_cpu(unsigned cpu) {
  std::string list;
  for (const unsigned usable : usable_cpus()) {
    if (usable == cpu) return {};
    list += fmt::format("{}{}", list.empty() ? "" : ", ", usable);
  }
  return fail(Errc::kInvalidArgument, "this process cannot run on core {}; choose from {}", cpu,
              list);
}

Result<> pin_this_thread(unsigned cpu) {
  cpu_set_t set;
  CPU_ZERO(&set);
  if (cpu < CPU_SETSIZE) CPU_SET(cpu, &set);
  if (sched_setaffinity(0, sizeof(set), &set) == 0) return {};
  const Error cause = errno_error(errno);
  FARBLOCK_TRY(check_cpu(cpu));
  return fail(cause, "cannot pin a thread to core {}", cpu);
}

Result<std::shared_ptr<Mailbox>> Mailbox::create() {
  auto wake_up = EventFd::create();
  FARBLOCK_TRY(wake_up);
  return std::make_shared<Mailbox>(std::move(*wake_up));
}

bool Mailbox::post(Task task) {
  const std::lock_guard lock(mutex_);
  if (closed_) return false;
  tasks_.push_back(std::move(task));
  if (!pending_.exchange(true)) wake_up_.signal();
  return true;
}

std::vector<Task> Mailbox::take_all(bool and_close) {
  const std::lock_guard lock(mutex_);
  closed_ = closed_ || and_close;
  pending_ = false;
  wake_up_.clear();
  return std::exchange(tasks_, {});
}

bool Mailbox::run_pending() {
  for (const Task& task : take_all(false)) task();
  return true;
}

void Mailbox::close() { take_all(true); }

Result<> run_in_background(Task task) {
  // Never destroyed: its threads may still be blocked when the process exits.
  return per_process<BackgroundPool>().run(std::move(task));
}

}  // namespace farblock::os
