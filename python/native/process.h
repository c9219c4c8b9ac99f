// The module's state for one process: fork, work in the background, the log and the exit.
//
// No thread of the library or of this module ever takes the GIL. What they have for Python goes to
// the housekeeping thread of farblock/_runtime.py.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <utility>

#include "farblock/result.h"

namespace farblock::python {

/// Remembers the process that made it. Thread: any.
class ProcessMark {
 public:
  ProcessMark();
  /// Whether the caller is a child of fork() of that process. If so, touch no lock of the object
  /// that has the mark, and give its state to keep_for_ever() instead of destroying it.
  [[nodiscard]] bool inherited() const;
  /// Raises DisconnectedError in such a child. `object` is a name such as "Disk". Needs the GIL.
  void check(const char* object) const;

 private:
  unsigned forks_;
};

/// Never destroys `object`. Thread: any.
void keep_for_ever(std::shared_ptr<void> object);

/// Returns the callback for the library's options, whose lines reach the logger "farblock". It
/// starts the housekeeping thread, on which destroy_with_gil() depends too. Needs the GIL.
LogCallback log_callback();

/// Has the housekeeping thread drop `object`, which holds Python objects. Thread: any.
void destroy_with_gil(std::shared_ptr<void> object);

/// Runs `work` on a new thread, or on this one if none can be made. Thread: any.
void run_in_background(std::function<void()> work);

/// Drops `object` on a new thread, and then passes `python_objects` to destroy_with_gil(). Use it
/// in a Python object's destructor for whatever may block. Thread: any.
void destroy_in_background(std::shared_ptr<void> object,
                           std::shared_ptr<void> python_objects = nullptr);

/// Shares an object whose destructor may block, so that any thread may drop the last reference.
/// A child of fork() leaves the object alone.
template <typename T>
std::shared_ptr<T> share_for_background(std::unique_ptr<T> object) {
  return {object.release(), [process = ProcessMark()](T* last) {
            if (process.inherited()) return keep_for_ever(std::shared_ptr<T>(last));
            run_in_background([last] { delete last; });
          }};
}

// These are for farblock/_runtime.py.

/// Makes this process's pipe to the housekeeping thread, and returns its two ends. Each line in it
/// is a LogLevel's digit and a log line, or is empty to ask for destroy_pending().
std::pair<int, int> open_housekeeping_pipe();
/// Drops what destroy_with_gil() was given. Needs the GIL.
void destroy_pending();
/// Returns whether all work in the background has ended within `limit`.
bool await_background(std::chrono::nanoseconds limit);

}  // namespace farblock::python
