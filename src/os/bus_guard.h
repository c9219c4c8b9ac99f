// The table of mappings in which a SIGBUS is survived. Used through os::Mapping.
#pragma once

#include <atomic>
#include <cstddef>
#include <span>

namespace farblock::os {

bool bus_guard_installed();

/// The flag that a fault in `range` sets; null if the table is full.
std::atomic<bool>* guard_range(std::span<std::byte> range, bool writable);
void unguard_range(std::atomic<bool>* flag);

}  // namespace farblock::os
