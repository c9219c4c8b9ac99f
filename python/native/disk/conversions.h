// Conversions that the calls for disks and for volumes share.
#pragma once

#include <string>
#include <vector>

#include "module.h"

namespace farblock::python::disk {

/// Converts a list of bytes objects.
inline std::vector<std::string> to_strings(const py::list& list) {
  std::vector<std::string> strings;
  for (const py::handle item : list) strings.push_back(item.cast<std::string>());
  return strings;
}

}  // namespace farblock::python::disk
