#include "tensors.h"

#include <algorithm>
#include <cstdint>

#include "buffers.h"

namespace farblock::python {
namespace {

// Spares most calls the questions to farblock/_tensors.py.
bool may_be_tensor(PyObject* object, std::span<const std::byte> bytes) {
  return !bytes.empty() && !PyBytes_Check(object) && !PyByteArray_Check(object) &&
         PyDict_GetItemString(PyImport_GetModuleDict(), "torch") != nullptr;
}

Object ask_about(const char* question, PyObject* object, std::span<const std::byte> bytes) {
  const Object function = import_name("farblock._tensors", question);
  const unsigned long long address = reinterpret_cast<std::uintptr_t>(bytes.data());
  return call_python([&] { return PyObject_CallFunction(function.get(), "OK", object, address); });
}

}  // namespace

void refuse_movable(PyObject* object, std::span<const std::byte> bytes) {
  if (may_be_tensor(object, bytes)) ask_about("refuse_movable", object, bytes);
}

std::shared_ptr<MovableBytes> MovableBytes::find(PyObject* object, std::span<const std::byte> bytes,
                                                 Waiting waiting) {
  if (!may_be_tensor(object, bytes)) return nullptr;
  const Object place =
      ask_about(waiting == Waiting::kInLoop ? "movable" : "movable_by_threads", object, bytes);
  if (place.get() == Py_None) return nullptr;
  Object storage = call_python([&] { return PySequence_GetItem(place.get(), 0); });
  const Object offset = call_python([&] { return PySequence_GetItem(place.get(), 1); });
  return std::make_shared<MovableBytes>(std::move(storage), to_number(offset.get(), "offset"));
}

std::byte* MovableBytes::data() const {
  // That method is native, so no other thread runs between its answer and our use of it.
  const Object address =
      call_python([&] { return PyObject_CallMethod(storage_.get(), "data_ptr", nullptr); });
  return reinterpret_cast<std::byte*>(to_number(address.get(), "data_ptr")) + offset_bytes_;
}

std::span<std::byte> MovableBytes::stage(std::span<Range> ranges) {
  staged_.assign(ranges.begin(), ranges.end());
  std::size_t size_bytes = 0;
  for (Range& range : ranges) {
    range.local_bytes = size_bytes;
    if (range.size_bytes > PTRDIFF_MAX - size_bytes) throw std::bad_alloc();
    size_bytes += range.size_bytes;
  }
  room_ = std::make_unique_for_overwrite<std::byte[]>(size_bytes);
  return {room_.get(), size_bytes};
}

void MovableBytes::collect() {
  const std::byte* const tensor = data();
  std::byte* next = room_.get();
  for (const Range& range : staged_) {
    next = std::copy_n(tensor + range.local_bytes, range.size_bytes, next);
  }
}

void MovableBytes::deliver() const {
  std::byte* const tensor = data();
  const std::byte* next = room_.get();
  for (const Range& range : staged_) {
    std::copy_n(next, range.size_bytes, tensor + range.local_bytes);
    next += range.size_bytes;
  }
}

}  // namespace farblock::python
