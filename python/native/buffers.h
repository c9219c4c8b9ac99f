// Python's buffers in both directions, and the arguments of a batch. Thread: one with the GIL.
#pragma once

#include "interpreter.h"

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "range.h"

namespace farblock::python {

/// Keeps an object's bytes exported, so that they are neither freed nor moved. It takes any object
/// with the buffer protocol, and a PyTorch tensor in main memory.
/// Errors: TypeError for another object, one that holds Python objects, or a read-only one where
///   kWritable is asked for; InvalidArgumentError if the bytes are not contiguous in C order.
class BufferView {
 public:
  enum Use { kReadable, kWritable };

  BufferView(PyObject* object, Use use);
  // A Py_buffer may point into itself, so it cannot move.
  BufferView(const BufferView&) = delete;
  BufferView& operator=(const BufferView&) = delete;
  /// Needs the GIL too; see destroy_with_gil().
  ~BufferView();

  /// Thread: any.
  [[nodiscard]] std::span<std::byte> bytes() const {
    return {static_cast<std::byte*>(view_.buf), static_cast<std::size_t>(view_.len)};
  }

 private:
  Py_buffer view_{};
};

/// For a type's bf_getbuffer: exports `bytes` as writable bytes that belong to `owner`. They must
/// stay mapped for as long as `owner` lives, whatever is closed: torch.frombuffer() releases the
/// export at once, and keeps only a reference.
int export_bytes(PyObject* owner, std::span<std::byte> bytes, Py_buffer* view, int flags);

/// Converts an int, or an object with __index__, for the argument `name`.
/// Errors: TypeError; InvalidArgumentError if it is negative or needs more than 64 bits.
std::uint64_t to_number(PyObject* object, const char* name);

/// Converts a sequence, array or tensor of such numbers. Arrays of 64-bit integers are fastest.
std::vector<std::uint64_t> to_numbers(PyObject* object, const char* name);

/// Converts the arguments that all batches take, and checks that each range is inside the buffer.
/// `sizes` is one number for all ranges, a sequence, or None to divide the buffer equally.
/// `buffer_offsets` is a sequence, or None for ranges that follow each other in the buffer.
std::vector<Range> to_ranges(PyObject* offsets, PyObject* sizes, PyObject* buffer_offsets,
                             std::size_t buffer_bytes);

}  // namespace farblock::python
