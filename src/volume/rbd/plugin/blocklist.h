// Ceph's blocklist, by commands to the monitors. Each blocks; RbdImage has their contracts.
#pragma once

#include <chrono>
#include <string>

#include "client.h"

namespace farblock::volume::rbd {

Result<> add_to_blocklist(rados_t rados, const std::string& address, std::chrono::seconds time);
Result<> remove_from_blocklist(rados_t rados, const std::string& address);
Result<std::chrono::seconds> time_left_on_blocklist(rados_t rados, const std::string& address);

}  // namespace farblock::volume::rbd
