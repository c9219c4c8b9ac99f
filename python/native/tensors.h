// Memory that PyTorch may move. It copies a tensor's storage to shared memory when the tensor is
// sent to another process, and frees the old block, whoever still has its address.
// Thread: one with the GIL. PyTorch needs that too to free the block.
#pragma once

#include "interpreter.h"

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "range.h"

namespace farblock::python {

/// How the caller waits for a call. A blocked thread cannot move a tensor; an event loop can.
enum class Waiting : bool { kBlocked, kInLoop };

/// Raises InvalidArgumentError if `bytes`, which `object` has exported, can be moved.
void refuse_movable(PyObject* object, std::span<const std::byte> bytes);

/// Follows such bytes through a call, and lends the library a copy in their place.
class MovableBytes {
 public:
  /// Returns null unless `bytes`, which `object` has exported, can be moved during the call.
  static std::shared_ptr<MovableBytes> find(PyObject* object, std::span<const std::byte> bytes,
                                            Waiting waiting);
  MovableBytes(Object storage, std::size_t offset_bytes)
      : storage_(std::move(storage)), offset_bytes_(offset_bytes) {}

  /// Where they begin. Valid until the GIL is released or Python code runs.
  [[nodiscard]] std::byte* data() const;

  /// Makes room for just these ranges, and changes their local offsets to ones in that room.
  std::span<std::byte> stage(std::span<Range> ranges);
  /// Copies the staged ranges from the tensor, for a write.
  void collect();
  /// Copies them to the tensor, after a read.
  void deliver() const;

 private:
  Object storage_;
  std::size_t offset_bytes_;
  std::vector<Range> staged_;
  std::unique_ptr<std::byte[]> room_;
};

}  // namespace farblock::python
