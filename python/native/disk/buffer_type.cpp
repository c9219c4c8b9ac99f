#include "disk/buffer_type.h"

#include "buffers.h"

namespace farblock::python::disk {
namespace {

struct Allocation {
  std::weak_ptr<OpenDisk> disk;
  std::shared_ptr<Pages> pages;
};

struct BufferObject {
  PyObject head;
  Allocation* allocation;
};

Allocation*& allocation_of(PyObject* self) {
  return reinterpret_cast<BufferObject*>(self)->allocation;
}

void destroy_buffer(PyObject* self) {
  const std::unique_ptr<Allocation> allocation(allocation_of(self));
  if (const auto disk = allocation->disk.lock(); disk && !disk->inherited()) {
    disk->forget(*allocation->pages);
  }
  PyTypeObject* const type = Py_TYPE(self);
  type->tp_free(self);
  Py_DECREF(type);
}

PyObject* refuse_construction(PyTypeObject* /*type*/, PyObject* /*args*/, PyObject* /*keywords*/) {
  return PyErr_Format(PyExc_TypeError, "use Disk.allocate() to make a Buffer");
}

PyObject* refuse_pickling(PyObject* /*self*/, PyObject* /*unused*/) {
  return PyErr_Format(PyExc_TypeError,
                      "cannot pickle or copy a Buffer, which belongs to this process; "
                      "bytes(buffer) copies its content");
}

int export_buffer(PyObject* self, Py_buffer* view, int flags) {
  return export_bytes(self, allocation_of(self)->pages->for_python(), view, flags);
}

Py_ssize_t buffer_length(PyObject* self) {
  return static_cast<Py_ssize_t>(allocation_of(self)->pages->for_python().size());
}

PyObject* get_items(PyObject* self, PyObject* key) {
  PyObject* const view = PyMemoryView_FromObject(self);
  if (view == nullptr) return nullptr;
  PyObject* const items = PyObject_GetItem(view, key);
  Py_DECREF(view);
  return items;
}

int set_items(PyObject* self, PyObject* key, PyObject* value) {
  PyObject* const view = PyMemoryView_FromObject(self);
  if (view == nullptr) return -1;
  const int status =
      value != nullptr ? PyObject_SetItem(view, key, value) : PyObject_DelItem(view, key);
  Py_DECREF(view);
  return status;
}

template <typename Function>
PyType_Slot type_slot(int id, Function* function) {
  return {id, reinterpret_cast<void*>(function)};
}

Object make_buffer_type() {
  static char doc[] =
      "Zeroed memory from Disk.allocate(), which goes to that disk's target with no copy.\n\n"
      "It has the buffer protocol, and a slice of it is a memoryview. The memory stays valid for\n"
      "as long as anything refers to it, also after the disk has been closed.";
  static PyMethodDef methods[] = {{"__reduce__", refuse_pickling, METH_NOARGS, nullptr}, {}};
  static PyType_Slot slots[] = {{Py_tp_doc, doc},
                                {Py_tp_methods, methods},
                                type_slot(Py_tp_new, refuse_construction),
                                type_slot(Py_tp_dealloc, destroy_buffer),
                                type_slot(Py_bf_getbuffer, export_buffer),
                                type_slot(Py_mp_length, buffer_length),
                                type_slot(Py_mp_subscript, get_items),
                                type_slot(Py_mp_ass_subscript, set_items),
                                {}};
  static PyType_Spec spec{"farblock.Buffer", sizeof(BufferObject), 0, Py_TPFLAGS_DEFAULT, slots};
  return call_python([] { return PyType_FromSpec(&spec); });
}

}  // namespace

PyObject* buffer_type() {
  static PyObject* const type = make_buffer_type().release();
  return type;
}

Object make_buffer(const std::shared_ptr<OpenDisk>& disk, std::shared_ptr<Pages> pages) {
  auto allocation = std::make_unique<Allocation>(Allocation{disk, std::move(pages)});
  auto* const type = reinterpret_cast<PyTypeObject*>(buffer_type());
  Object buffer = call_python([&] { return type->tp_alloc(type, 0); });
  allocation_of(buffer.get()) = allocation.release();
  return buffer;
}

}  // namespace farblock::python::disk
