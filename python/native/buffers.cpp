#include "buffers.h"

#include <cstring>

#include "farblock/result.h"

namespace farblock::python {
namespace {

bool get_buffer(PyObject* object, Py_buffer& view) {
  return enter_python([&] { return PyObject_GetBuffer(object, &view, PyBUF_RECORDS_RO); }) == 0;
}

void release_buffer(Py_buffer& view) {
  enter_python([&] { PyBuffer_Release(&view); });
}

std::string type_name(PyObject* object) { return Py_TYPE(object)->tp_name; }

[[noreturn]] void refuse_argument(std::string message) {
  raise({Errc::kInvalidArgument, std::move(message)});
}

// Bytes from a peer in place of an object's address would crash the interpreter.
bool holds_objects(const char* format) {
  bool in_name = false;  // A structure's fields have names between colons.
  for (; format != nullptr && *format != '\0'; ++format) {
    if (*format == ':') in_name = !in_name;
    if (*format == 'O' && !in_name) return true;
  }
  return false;
}

// Copies a row of 64-bit integers. Returns false for anything else, and if one is negative.
bool copy_array(PyObject* object, std::vector<std::uint64_t>& numbers) {
  Py_buffer view;
  if (!PyObject_CheckBuffer(object)) return false;
  if (!get_buffer(object, view)) {
    PyErr_Clear();
    return false;
  }
  const std::unique_ptr<Py_buffer, void (*)(Py_buffer*)> held(
      &view, [](Py_buffer* taken) { release_buffer(*taken); });
  const std::string_view format = view.format != nullptr ? view.format : "B";
  const bool is_signed = format == "q" || format == "l";
  if (view.ndim != 1 || view.itemsize != 8 || !(is_signed || format == "Q" || format == "L") ||
      PyBuffer_IsContiguous(&view, 'C') == 0) {
    return false;
  }
  numbers.resize(static_cast<std::size_t>(view.len) / 8);
  if (!numbers.empty()) std::memcpy(numbers.data(), view.buf, numbers.size() * 8);
  std::uint64_t all_bits = 0;
  for (const std::uint64_t number : numbers) all_bits |= number;
  return !is_signed || all_bits <= INT64_MAX;
}

std::vector<std::uint64_t> one_for_each(PyObject* object, const char* name, std::size_t count) {
  std::vector<std::uint64_t> numbers = to_numbers(object, name);
  if (numbers.size() != count) {
    refuse_argument("there are " + std::to_string(count) + " offsets, but " +
                    std::to_string(numbers.size()) + " " + name);
  }
  return numbers;
}

}  // namespace

BufferView::BufferView(PyObject* object, Use use) {
  if (!get_buffer(object, view_)) {
    PyErr_Clear();
    const Object adapt = import_name("farblock._buffers", "adapt");
    const Object adapted = call_python([&] { return PyObject_CallOneArg(adapt.get(), object); });
    if (!get_buffer(adapted.get(), view_)) throw PythonError{};
  }
  const bool has_objects = holds_objects(view_.format);
  const bool contiguous = PyBuffer_IsContiguous(&view_, 'C') != 0;
  if (!has_objects && contiguous && (use == kReadable || view_.readonly == 0)) return;
  release_buffer(view_);
  const std::string subject = "this " + type_name(object);
  if (has_objects) raise(PyExc_TypeError, subject + " holds Python objects, not plain bytes");
  if (!contiguous) {
    refuse_argument(subject + " is not contiguous in C order; pass a contiguous copy of it");
  }
  raise(PyExc_TypeError, subject + " is read-only; pass a writable buffer, such as a bytearray");
}

BufferView::~BufferView() { release_buffer(view_); }

int export_bytes(PyObject* owner, std::span<std::byte> bytes, Py_buffer* view, int flags) {
  return PyBuffer_FillInfo(view, owner, bytes.data(), static_cast<Py_ssize_t>(bytes.size()), 0,
                           flags);
}

std::uint64_t to_number(PyObject* object, const char* name) {
  Object converted;
  if (!PyLong_Check(object)) {
    if (PyIndex_Check(object) == 0) {
      raise(PyExc_TypeError, std::string(name) + " takes integers, not " + type_name(object));
    }
    converted = call_python([&] { return PyNumber_Index(object); });
    object = converted.get();
  }
  const std::uint64_t number =  // The first is several times faster for large numbers.
      sizeof(long) == 8 ? PyLong_AsUnsignedLong(object) : PyLong_AsUnsignedLongLong(object);
  if (number == UINT64_MAX && PyErr_Occurred() != nullptr) {
    PyErr_Clear();
    refuse_argument(std::string(name) + " must not be negative or need more than 64 bits");
  }
  return number;
}

std::vector<std::uint64_t> to_numbers(PyObject* object, const char* name) {
  std::vector<std::uint64_t> numbers;
  if (copy_array(object, numbers)) return numbers;
  Object listed;
  if (!PyList_CheckExact(object) && !PyTuple_CheckExact(object)) {
    const Object to_list = import_name("farblock._buffers", "to_list");
    listed = call_python([&] { return PyObject_CallFunction(to_list.get(), "Os", object, name); });
    object = listed.get();
  }
  // A tuple, because an item's __index__ could change a list.
  const Object items = call_python([&] { return PySequence_Tuple(object); });
  numbers.resize(static_cast<std::size_t>(PyTuple_GET_SIZE(items.get())));
  for (std::size_t index = 0; index < numbers.size(); ++index) {
    numbers[index] = to_number(PyTuple_GET_ITEM(items.get(), index), name);
  }
  return numbers;
}

std::vector<Range> to_ranges(PyObject* offsets, PyObject* sizes, PyObject* buffer_offsets,
                             std::size_t buffer_bytes) {
  const std::vector<std::uint64_t> remote = to_numbers(offsets, "offsets");
  const std::size_t count = remote.size();
  std::vector<std::uint64_t> local;
  if (buffer_offsets != Py_None) local = one_for_each(buffer_offsets, "buffer_offsets", count);

  std::vector<std::uint64_t> each_size;
  std::uint64_t common_size = 0;
  if (sizes == Py_None) {
    if (buffer_offsets != Py_None) refuse_argument("a batch with buffer_offsets needs sizes too");
    if (count != 0 && buffer_bytes % count != 0) {
      refuse_argument("a buffer of " + std::to_string(buffer_bytes) +
                      " bytes does not divide into " + std::to_string(count) +
                      " equal ranges; pass sizes");
    }
    common_size = count != 0 ? buffer_bytes / count : 0;
  } else if (PyIndex_Check(sizes) != 0 && PySequence_Check(sizes) == 0) {
    common_size = to_number(sizes, "sizes");
  } else {
    each_size = one_for_each(sizes, "sizes", count);
  }

  std::vector<Range> ranges(count);
  std::uint64_t next_bytes = 0;
  for (std::size_t index = 0; index < count; ++index) {
    const std::uint64_t size = each_size.empty() ? common_size : each_size[index];
    const std::uint64_t start = local.empty() ? next_bytes : local[index];
    if (start > buffer_bytes || size > buffer_bytes - start) {
      refuse_argument("range " + std::to_string(index) + " of the batch, " + std::to_string(size) +
                      " bytes at " + std::to_string(start) + ", is outside the buffer of " +
                      std::to_string(buffer_bytes) + " bytes");
    }
    ranges[index] = {remote[index], start, size};
    next_bytes = start + size;
  }
  return ranges;
}

}  // namespace farblock::python
