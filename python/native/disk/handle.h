// What Python's objects for a disk and for its asynchronous calls hold. Thread: one with the GIL.
#pragma once

#include "buffers.h"
#include "disk/open_disk.h"
#include "tensors.h"

namespace farblock::python::disk {

/// Closes the disk in the background when it is destroyed, or else when the interpreter has ended.
class Handle {
 public:
  explicit Handle(std::shared_ptr<OpenDisk> disk);
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;
  ~Handle();

  /// Raises in a child of fork().
  [[nodiscard]] const std::shared_ptr<OpenDisk>& disk() const {
    process_.check("Disk");
    return disk_;
  }
  [[nodiscard]] bool inherited() const { return process_.inherited(); }

 private:
  const ProcessMark process_;
  const std::shared_ptr<OpenDisk> disk_;
};

/// A checked transfer, with the Python object whose memory it uses.
class Call {
 public:
  /// The arguments of a call, as farblock/_disk.py passes them. Unused ones are None.
  struct Arguments {
    Op op;
    IoOptions options;
    bool is_batch;
    PyObject* offsets;  ///< One number, unless it is a batch. So is `sizes`.
    PyObject* buffer;
    PyObject* sizes;  ///< A single read that has a size makes a bytes object.
    PyObject* buffer_offsets;
  };

  Call(const Handle& handle, const Arguments& arguments, Waiting waiting);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  /// Abandons a transfer that start() began and that is still running.
  ~Call();

  /// Runs it to its end. Returns the bytes that were read, or None.
  Object run();

  /// Starts it on the first queue, whose advance() will give `tag`, which must not be zero.
  void start(std::uint64_t tag);
  /// Once it has ended: returns what run() would, or raises.
  Object result();
  /// Afterwards nothing touches the caller's memory, and there is no result.
  void abandon();

 private:
  const std::shared_ptr<OpenDisk> disk_;
  const std::shared_ptr<Transfer> transfer_ = std::make_shared<Transfer>();
  std::optional<BufferView> view_;
  std::shared_ptr<MovableBytes> movable_;
  Object made_bytes_;
  bool started_ = false;
};

}  // namespace farblock::python::disk
