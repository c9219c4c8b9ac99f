// A transfer whose caller waits for it.
#pragma once

#include "disk/open_disk.h"

namespace farblock::python::disk {

/// Runs a prepared transfer on the caller's thread, with the GIL released, and raises its error.
/// However it ends, also by Ctrl-C, nothing touches the transfer's data afterwards.
void run_blocking(OpenDisk& disk, const std::shared_ptr<Transfer>& transfer);

}  // namespace farblock::python::disk
