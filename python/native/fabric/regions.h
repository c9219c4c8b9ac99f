// Keeps registered memory alive for peers, operations and views. Thread: one with the GIL.
#pragma once

#include "buffers.h"  // Python.h must come first.

#include <map>

#include "farblock/fabric_memory.h"
#include "tensors.h"

namespace farblock::fabric::python {

using namespace farblock::python;

class Memory;

/// A domain's open regions by address, so that a view of one needs no registration of its own.
using RegionIndex = std::multimap<const std::byte*, std::weak_ptr<Memory>>;

/// A Region, and what keeps its memory in place, such as a Python object's export. That is dropped
/// only after no peer can touch the memory, which may be later than the destructor.
class Memory {
 public:
  Memory(Region made, std::shared_ptr<void> keeper, bool is_writable)
      : region(std::move(made)), writable(is_writable), keeper_(std::move(keeper)) {}
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;
  ~Memory();

  Region region;
  const bool writable;

 private:
  std::shared_ptr<void> keeper_;
};

/// The native part of farblock.fabric.Region.
class RegionObject {
 public:
  RegionObject(std::shared_ptr<Memory> memory, std::shared_ptr<RegionIndex> index);
  RegionObject(const RegionObject&) = delete;
  RegionObject& operator=(const RegionObject&) = delete;
  ~RegionObject() { leave_index(); }

  /// Raises once withdraw() has been called.
  [[nodiscard]] const std::shared_ptr<Memory>& memory() const;
  [[nodiscard]] bool belongs_to(const RegionIndex& index) const { return index_.get() == &index; }
  [[nodiscard]] bool closed() const { return !entry_; }
  /// Takes every peer's access away. Returns whether nothing can touch the memory any more.
  bool withdraw();
  /// For bf_getbuffer, of the Python object `owner`.
  int export_to(PyObject* owner, Py_buffer* view, int flags);

 private:
  void leave_index();

  std::shared_ptr<Memory> memory_;
  std::shared_ptr<RegionIndex> index_;
  std::optional<RegionIndex::iterator> entry_;
  // A tensor keeps a reference but no export, so one view is enough to keep the memory for good.
  bool was_viewed_ = false;
};

/// Registers the bytes of a Python object. Refuses those that PyTorch can move.
std::shared_ptr<Memory> register_object(const Domain& domain, PyObject* object, Access access);

/// The local side of a read or write.
class LocalBuffer {
 public:
  /// Finds the region that the bytes of `object` lie in, if there is one. `as_region` is the
  /// object's native part, if it is a Region.
  LocalBuffer(const RegionIndex& index, PyObject* object, const RegionObject* as_region,
              BufferView::Use use, Waiting waiting);

  [[nodiscard]] std::size_t size_bytes() const { return bytes_.size(); }
  /// Returns the registered memory that the ranges' local offsets are in from now on. Without a
  /// region, that is the bytes or a copy of them, registered for as long as this lives.
  Slice prepare(const Domain& domain, std::span<Range> ranges);
  /// Set if a read goes to a copy, which must be delivered.
  [[nodiscard]] const MovableBytes* movable() const { return movable_.get(); }

 private:
  const bool filled_;
  std::span<std::byte> bytes_;
  std::shared_ptr<BufferView> view_;
  std::shared_ptr<MovableBytes> movable_;
  std::shared_ptr<Memory> memory_;
};

}  // namespace farblock::fabric::python
