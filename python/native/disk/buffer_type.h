// farblock.Buffer, the Python type of a disk's allocated memory. Thread: one with the GIL.
#pragma once

#include "interpreter.h"

#include "disk/open_disk.h"

namespace farblock::python::disk {

/// Returns the type, as a borrowed reference.
PyObject* buffer_type();

/// The pages stay mapped while the object lives. It does not keep the disk open.
Object make_buffer(const std::shared_ptr<OpenDisk>& disk, std::shared_ptr<Pages> pages);

}  // namespace farblock::python::disk
