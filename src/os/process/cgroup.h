// The limits that this process's control groups put on it, in versions 1 and 2 of cgroups.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

namespace farblock::os {

// Each limit is the lowest among the process's group and its visible ancestors, or nothing if none
// has one. `process` is the process's folder in /proc.

/// How many cores' worth of CPU time the process may use: 0.5 for systemd's `CPUQuota=50%`.
std::optional<double> cgroup_cpu_quota(const std::filesystem::path& process = "/proc/self");
/// Whether the quota is less than the main thread's number of cores, and so can be used up. The
/// calling thread's own cores do not count, since the quota is for all threads together.
bool is_under_cpu_quota(const std::filesystem::path& process = "/proc/self");
/// Swap is not counted.
std::optional<std::uint64_t> cgroup_memory_limit_bytes(
    const std::filesystem::path& process = "/proc/self");

}  // namespace farblock::os
