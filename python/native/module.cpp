// farblock._native: keys, and what farblock/_runtime.py needs. Programs use the package around it.
#include "module.h"

#include "buffers.h"
#include "process.h"

namespace farblock::python {
namespace {

Key key_from_secret(py::handle secret) {
  const BufferView view(secret.ptr(), BufferView::kReadable);
  if (view.bytes().size() != kKeyBytes) {
    raise({Errc::kInvalidArgument, "a key's secret is " + std::to_string(kKeyBytes) +
                                       " bytes, not " + std::to_string(view.bytes().size())});
  }
  return Key::from_secret(view.bytes().first<kKeyBytes>());
}

void bind_keys(py::module_& module) {
  const py::class_<Key> key(module, "Key");
  module.def("load_key", [](const std::string& path) {
    return check(without_gil([&] { return Key::load(path); }));
  });
  module.def("generate_key", [](const std::string& path) {
    return check(without_gil([&] { return Key::generate(path); }));
  });
  module.def("key_from_secret", key_from_secret);
  module.def("same_key", [](const Key& one, const Key& other) { return one == other; });
}

void bind_runtime(py::module_& module) {
  module.def("version", [] { return std::string(version()); });
  module.def("open_housekeeping_pipe", open_housekeeping_pipe);
  module.def("destroy_pending", destroy_pending);
  module.def("await_background", [](double seconds) {
    const auto limit = to_duration(seconds, "seconds");
    return without_gil([&] { return await_background(limit); });
  });
}

PyObject* refuse_new(PyTypeObject* type, PyObject* /*args*/, PyObject* /*keywords*/) {
  return PyErr_Format(PyExc_TypeError, "only farblock can make a %s", type->tp_name);
}

// pybind11's __new__ makes an object with no C++ value, whose methods would use junk as one.
void forbid_construction(const py::module_& module) {
  for (const auto item : py::dict(module.attr("__dict__"))) {
    if (!PyType_Check(item.second.ptr())) continue;
    auto* const type = reinterpret_cast<PyTypeObject*>(item.second.ptr());
    if (py::detail::get_type_info(type) != nullptr) type->tp_new = refuse_new;
  }
}

}  // namespace

std::optional<Key> to_key(py::handle key) {
  if (key.is_none()) return std::nullopt;
  const Object unwrap = import_name("farblock._key", "unwrap");
  return to_pybind(call_python([&] { return PyObject_CallOneArg(unwrap.get(), key.ptr()); }))
      .cast<Key>();
}

fabric::DomainOptions to_domain_options(py::handle rdma) {
  fabric::DomainOptions options{.log = log_callback()};
  if (rdma.is_none()) return options;
  const Object unpack = import_name("farblock._rdma", "unpack");
  const py::tuple fields =
      to_pybind(call_python([&] { return PyObject_CallOneArg(unpack.get(), rdma.ptr()); }));
  options.device = fields[0].cast<std::string>();
  if (!fields[1].is_none()) options.traffic_class = fields[1].cast<std::uint8_t>();
  if (!fields[2].is_none()) options.service_level = fields[2].cast<std::uint8_t>();
  options.shared_receive_queue = fields[3].cast<bool>();
  if (!fields[4].is_none()) {
    options.ack_timeout = to_milliseconds(fields[4].cast<double>(), "ack_timeout");
  }
  options.relaxed_ordering = fields[5].cast<bool>();
  return options;
}

}  // namespace farblock::python

PYBIND11_MODULE(_native, module) {
  using namespace farblock::python;
  // NOLINTNEXTLINE(performance-unnecessary-value-param): pybind11 sets the signature.
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      if (thrown) std::rethrow_exception(thrown);
    } catch (const PythonError&) {  // Python's exception is set already.
    }
  });
  bind_runtime(module);
  bind_keys(module);
  bind_fabric(module);
  bind_disks(module);
  bind_volumes(module);
  forbid_construction(module);
}
