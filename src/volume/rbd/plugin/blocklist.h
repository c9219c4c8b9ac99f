// Fences Ceph clients, by blocklist commands to the monitors.
#pragma once

#include <string>

#include "client.h"

namespace farblock::volume::rbd {

/// As RbdImage::fence() and RbdImage::is_fenced().
Result<> fence_client(rados_t rados, const std::string& address);
Result<bool> is_fenced_client(rados_t rados, const std::string& address);

}  // namespace farblock::volume::rbd
