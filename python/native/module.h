// The parts of farblock._native. Only the files that define classes for Python include this.
#pragma once

#include <pybind11/pybind11.h>

#include <optional>

#include "farblock/fabric_memory.h"
#include "farblock/key.h"
#include "interpreter.h"

namespace farblock::python {

namespace py = pybind11;

inline py::object to_pybind(Object object) {
  return py::reinterpret_steal<py::object>(object.release());
}

/// Converts a farblock.Key or None.
std::optional<Key> to_key(py::handle key);

/// Converts a farblock.RdmaOptions or None, and sets the log callback.
fabric::DomainOptions to_domain_options(py::handle rdma);

void bind_fabric(py::module_& module);
void bind_disks(py::module_& module);
void bind_volumes(py::module_& module);

}  // namespace farblock::python
