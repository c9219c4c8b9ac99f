#include "interpreter.h"  // Python.h must come first.

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <climits>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "process.h"

namespace farblock::python {
namespace {

// Never destroyed, since threads may use it during exit. A child of fork() makes its own.
struct ProcessState {
  const ProcessState* parents = nullptr;  // Kept reachable, for leak checkers.
  std::atomic<int> pipe{-1};
  std::atomic<unsigned> dropped_lines{0};

  std::mutex mutex;
  std::condition_variable background_ended;
  unsigned background_threads = 0;
  std::vector<std::shared_ptr<void>> pending;
  std::vector<std::shared_ptr<void>> kept;
};

unsigned forks_so_far = 0;  // Changes only in a child, while it has one thread.

ProcessState& process_state() {
  static ProcessState* state = [] {
    pthread_atfork(nullptr, nullptr, [] {
      ++forks_so_far;
      state = new ProcessState{.parents = state};
    });
    return new ProcessState;
  }();
  return *state;
}

// Never blocks. A write of up to PIPE_BUF bytes is whole or fails, so lines do not mix.
bool send_line(std::string line) {
  line.resize(std::min<std::size_t>(line.size(), PIPE_BUF - 1));
  std::replace(line.begin(), line.end(), '\n', ' ');
  line += '\n';
  return write(process_state().pipe, line.data(), line.size()) > 0;
}

bool send_log_line(LogLevel level, std::string_view text) {
  return send_line(std::to_string(static_cast<int>(level)).append(text));
}

void log_line(LogLevel level, std::string_view text) {
  std::atomic<unsigned>& dropped = process_state().dropped_lines;
  if (const unsigned count = dropped.exchange(0); count != 0) {
    const std::string notice = std::to_string(count) + " log lines were dropped";
    if (!send_log_line(LogLevel::kWarning, notice)) dropped += count;
  }
  if (!send_log_line(level, text)) ++dropped;
}

}  // namespace

ProcessMark::ProcessMark() : forks_((process_state(), forks_so_far)) {}

bool ProcessMark::inherited() const { return forks_ != forks_so_far; }

void ProcessMark::check(const char* object) const {
  if (!inherited()) return;
  raise({Errc::kDisconnected, std::string("this ") + object +
                                  " belongs to the parent process; after fork(), open a new one"});
}

void keep_for_ever(std::shared_ptr<void> object) {
  ProcessState& state = process_state();
  const std::lock_guard lock(state.mutex);
  state.kept.push_back(std::move(object));
}

LogCallback log_callback() {
  const Object start = import_name("farblock._runtime", "start_housekeeping");
  call_python([&] { return PyObject_CallNoArgs(start.get()); });
  return log_line;
}

void destroy_with_gil(std::shared_ptr<void> object) {
  if (!object) return;
  ProcessState& state = process_state();
  {
    const std::lock_guard lock(state.mutex);
    state.pending.push_back(std::move(object));
  }
  send_line({});  // If the pipe is full, the thread is about to wake up anyway.
}

void run_in_background(std::function<void()> work) {
  ProcessState& state = process_state();
  const auto run = [shared = std::make_shared<std::function<void()>>(std::move(work)), &state] {
    std::exchange(*shared, nullptr)();  // What it has captured is destroyed on this thread too.
    const std::lock_guard lock(state.mutex);
    --state.background_threads;
    state.background_ended.notify_all();
  };
  {
    const std::lock_guard lock(state.mutex);
    ++state.background_threads;
  }
  try {
    std::thread(run).detach();
  } catch (const std::system_error&) {
    run();
  }
}

void destroy_in_background(std::shared_ptr<void> object, std::shared_ptr<void> python_objects) {
  run_in_background([first = std::move(object), second = std::move(python_objects)]() mutable {
    first.reset();
    destroy_with_gil(std::move(second));
  });
}

std::pair<int, int> open_housekeeping_pipe() {
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) != 0) {
    PyErr_SetFromErrno(PyExc_OSError);
    throw PythonError{};
  }
  fcntl(ends[1], F_SETFL, O_NONBLOCK);
  process_state().pipe = ends[1];
  return {ends[0], ends[1]};
}

void destroy_pending() {
  ProcessState& state = process_state();
  std::vector<std::shared_ptr<void>> taken;  // Destroyed after the lock has been released.
  const std::lock_guard lock(state.mutex);
  taken.swap(state.pending);
}

bool await_background(std::chrono::nanoseconds limit) {
  ProcessState& state = process_state();
  std::unique_lock lock(state.mutex);
  return state.background_ended.wait_for(lock, limit,
                                         [&] { return state.background_threads == 0; });
}

}  // namespace farblock::python
