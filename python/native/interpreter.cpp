#include "interpreter.h"

#include <unistd.h>

#include <algorithm>

namespace farblock::python {

void raise(const Error& error) {
  const Object make = import_name("farblock.errors", "_from_code");
  const Object message = to_text(error.message);
  const Object made = call_python([&] {
    return PyObject_CallFunction(make.get(), "iO", static_cast<int>(error.code), message.get());
  });
  PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(made.get())), made.get());
  throw PythonError{};
}

void raise(PyObject* type, const std::string& message) {
  const Object text = to_text(message);
  enter_python([&] { PyErr_SetObject(type, text.get()); });
  throw PythonError{};
}

void sleep_for_ever() {
  for (;;) pause();
}

Object import_name(const char* module, const char* name) {
  const Object imported = call_python([&] { return PyImport_ImportModule(module); });
  return call_python([&] { return PyObject_GetAttrString(imported.get(), name); });
}

Object to_text(std::string_view text) {
  return call_python([&] {
    return PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()),
                                "backslashreplace");
  });
}

void check_signals() {
  if (enter_python(PyErr_CheckSignals) != 0) throw PythonError{};
}

std::chrono::nanoseconds to_duration(double seconds, const char* name) {
  constexpr double kMaxSeconds = 100.0 * 365 * 24 * 3600;
  if (!(seconds >= 0)) {
    raise({Errc::kInvalidArgument, std::string(name) + " must be zero or more seconds"});
  }
  return std::chrono::ceil<std::chrono::nanoseconds>(
      std::chrono::duration<double>(std::min(seconds, kMaxSeconds)));
}

std::chrono::milliseconds to_milliseconds(double seconds, const char* name) {
  return std::chrono::ceil<std::chrono::milliseconds>(to_duration(seconds, name));
}

}  // namespace farblock::python
