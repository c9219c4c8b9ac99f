// Finds a process's cgroup folders through /proc, as cgroups(7) and proc(5) describe.
#include "os/process/cgroup.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <sstream>
#include <string>
#include <vector>

#include "os/text/lists.h"

namespace farblock::os {
namespace {

namespace fs = std::filesystem;

// Version 1 writes "no limit" as the last page below 2^63.
constexpr std::uint64_t kUnlimitedFromBytes = std::uint64_t{1} << 62;

bool lists(const std::string& commas, const std::string& word) {
  return std::ranges::count(split_at_commas(commas), word) != 0;
}

struct Membership {
  fs::path group;
  bool version_1 = false;
};

// A controller is in a version 1 hierarchy that names it, or else in the version 2 one.
Membership membership_for(const fs::path& process, const std::string& controller) {
  Membership found;
  std::ifstream lines(process / "cgroup");
  for (std::string id, controllers, group; std::getline(lines, id, ':') &&
                                           std::getline(lines, controllers, ':') &&
                                           std::getline(lines, group);) {
    if (lists(controllers, controller)) return {group, true};
    if (controllers.empty()) found.group = group;
  }
  return found;
}

// mountinfo writes a space, a tab, a newline and a backslash as three octal digits.
std::string without_octal_escapes(std::string field) {
  for (std::size_t at = 0; (at = field.find('\\', at)) != std::string::npos; ++at) {
    const auto code = std::strtol(field.substr(at + 1, 3).c_str(), nullptr, 8);
    field.replace(at, 4, 1, static_cast<char>(code));
  }
  return field;
}

// From the top of what is mounted down to the process's own group.
std::vector<fs::path> group_folders(const fs::path& process, const std::string& controller) {
  const Membership member = membership_for(process, controller);
  std::vector<fs::path> folders;
  std::ifstream mounts(process / "mountinfo");
  for (std::string line; std::getline(mounts, line);) {
    std::string skipped, root, mount_point, type, options;
    std::istringstream fields(line);
    fields >> skipped >> skipped >> skipped >> root >> mount_point;
    while (fields >> skipped && skipped != "-") continue;
    fields >> type >> skipped >> options;
    if (member.version_1 ? type != "cgroup" || !lists(options, controller) : type != "cgroup2") {
      continue;
    }
    // A container may have only its own part of the hierarchy mounted.
    const fs::path below = member.group.lexically_relative(without_octal_escapes(root));
    if (below.empty() || *below.begin() == "..") continue;
    folders.emplace_back(without_octal_escapes(mount_point));
    for (const fs::path& name : below) folders.push_back(folders.back() / name);
  }
  return folders;
}

template <typename T>
void keep_least(std::optional<T>& least, T value) {
  least = std::min(least.value_or(value), value);
}

}  // namespace

std::optional<double> cgroup_cpu_quota(const fs::path& process) {
  std::optional<double> cores;
  for (const fs::path& folder : group_folders(process, "cpu")) {
    // With no limit, version 2 has "max", which is no number, and version 1 has -1.
    std::int64_t quota_us = 0;
    std::int64_t period_us = 0;
    std::ifstream(folder / "cpu.max") >> quota_us >> period_us;
    std::ifstream(folder / "cpu.cfs_quota_us") >> quota_us;
    std::ifstream(folder / "cpu.cfs_period_us") >> period_us;
    if (quota_us > 0 && period_us > 0) keep_least(cores, static_cast<double>(quota_us) / period_us);
  }
  return cores;
}

bool is_under_cpu_quota(const fs::path& process) {
  const auto cores = cgroup_cpu_quota(process);
  cpu_set_t usable;
  return cores &&
         (sched_getaffinity(getpid(), sizeof(usable), &usable) != 0 || *cores < CPU_COUNT(&usable));
}

std::optional<std::uint64_t> cgroup_memory_limit_bytes(const fs::path& process) {
  std::optional<std::uint64_t> least_bytes;
  for (const fs::path& folder : group_folders(process, "memory")) {
    for (const char* file : {"memory.max", "memory.limit_in_bytes"}) {
      std::uint64_t limit_bytes = 0;
      if (std::ifstream(folder / file) >> limit_bytes && limit_bytes < kUnlimitedFromBytes) {
        keep_least(least_bytes, limit_bytes);
      }
    }
  }
  return least_bytes;
}

}  // namespace farblock::os
