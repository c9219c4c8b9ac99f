// What all of the module needs from the interpreter: errors, the GIL, and Ctrl-C.
// It does not include pybind11, which is slow to compile. Thread: one that holds the GIL.
#pragma once

#include <Python.h>

#include <chrono>
#include <exception>
#include <memory>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include "farblock/result.h"

namespace farblock::python {

/// Thrown once Python's exception has been set. The module passes that on to the caller.
struct PythonError {};

/// Raises the subclass of farblock.Error for the code.
[[noreturn]] void raise(const Error& error);
/// Raises a built-in exception, such as PyExc_TypeError.
[[noreturn]] void raise(PyObject* type, const std::string& message);

/// Returns the value, or raises the error.
template <typename T>
T check(Result<T> result) {
  if (!result) raise(result.error());
  if constexpr (!std::is_void_v<T>) return std::move(*result);
}

[[noreturn]] void sleep_for_ever();

/// Runs `call`, which uses Python's C API and throws nothing. Use it for any call that may run
/// Python code. When the interpreter exits, it ends a daemon thread that asks for the GIL with
/// pthread_exit(). That would run our destructors without the GIL, so the thread sleeps instead.
template <typename Call>
auto enter_python(Call call) noexcept {
  try {
    return call();
  } catch (...) {
    sleep_for_ever();
  }
}

struct DropReference {
  void operator()(PyObject* object) const {
    enter_python([&] { Py_DECREF(object); });
  }
};
/// Owns one reference.
using Object = std::unique_ptr<PyObject, DropReference>;

/// Runs `call`, which returns a new reference, or null with an exception set.
template <typename Call>
Object call_python(Call call) {
  Object result(enter_python(call));
  if (!result) throw PythonError{};
  return result;
}

/// Returns `name` of the module, which is imported if need be.
Object import_name(const char* module, const char* name);

/// Text from the library or from a peer as a str. Bytes that are not UTF-8 are escaped.
Object to_text(std::string_view text);

/// Releases the GIL while it exists. Use it in place of pybind11's gil_scoped_release, which
/// aborts in a daemon thread at exit. Unlock every mutex before it ends, because it may never end.
class ReleasedGil {
 public:
  ReleasedGil() : thread_(PyEval_SaveThread()) {}
  ReleasedGil(const ReleasedGil&) = delete;
  ReleasedGil& operator=(const ReleasedGil&) = delete;
  ~ReleasedGil() {
    enter_python([&] { PyEval_RestoreThread(thread_); });
  }

 private:
  PyThreadState* thread_;
};

template <typename Call>
auto without_gil(Call call) {
  const ReleasedGil released;
  return call();
}

/// Runs the handlers of pending signals, and throws if one raises, as that of Ctrl-C does. A
/// handler may call the package again, so hold no lock.
void check_signals();

/// The longest that a wait goes on without check_signals().
inline constexpr std::chrono::milliseconds kSignalInterval{50};

/// Calls `step(limit)` without the GIL until it returns true, and check_signals() in between. A
/// step should return after about `limit`.
template <typename Step>
void wait_until(Step step) {
  while (!without_gil([&] { return step(kSignalInterval); })) check_signals();
}

/// Converts a time in seconds, for the argument `name`. Refuses negative times and NaN. Infinity
/// becomes 100 years, which can still be added to a clock's time.
std::chrono::nanoseconds to_duration(double seconds, const char* name);
/// The same, rounded up.
std::chrono::milliseconds to_milliseconds(double seconds, const char* name);

}  // namespace farblock::python
