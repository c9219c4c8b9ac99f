// Keeps registered memory alive for peers, operations and views. Thread: one with the GIL.
#pragma once

#include "buffers.h"  // Python.h must come first.

#include <map>

#include "farblock/fabric_memory.h"

namespace farblock::fabric::python {

using namespace farblock::python;

class Memory;

/// A domain's open regions by address, so that a view of one needs no registration of its own.
using RegionIndex = std::multimap<const std::byte*, std::weak_ptr<Memory>>;

/// A Region, and the export of the Python object that it lies in, if there is one. The export ends
/// only after no peer can touch the memory, which may be later than the destructor.
class Memory {
 public:
  Memory(Region made, std::shared_ptr<BufferView> view, bool is_writable)
      : region(std::move(made)), writable(is_writable), view_(std::move(view)) {}
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;
  ~Memory();

  Region region;
  const bool writable;

 private:
  std::shared_ptr<BufferView> view_;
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

/// Registers the bytes of a Python object.
std::shared_ptr<Memory> register_object(const Domain& domain, PyObject* object, Access access);

/// The local side of a read or write.
struct LocalBuffer {
  std::shared_ptr<BufferView> view;
  std::shared_ptr<Memory> memory;
  Slice whole;
};

/// Finds the region that the bytes of `object` lie in, or registers them for as long as the result
/// lives. `as_region` is the object's native part, if it is a Region.
std::shared_ptr<LocalBuffer> borrow_buffer(const Domain& domain, const RegionIndex& index,
                                           PyObject* object, const RegionObject* as_region,
                                           BufferView::Use use);

}  // namespace farblock::fabric::python
