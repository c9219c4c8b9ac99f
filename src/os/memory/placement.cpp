#include "os/memory/placement.h"

#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <limits>
#include <string>

#include "os/process/folders.h"
#include "os/thread/thread.h"

namespace farblock::os {
namespace {

thread_local std::optional<unsigned> scope_cpu;

std::optional<unsigned> node_of(unsigned cpu) {
  for (const auto& entry : paths_in("/sys/devices/system/cpu/cpu" + std::to_string(cpu))) {
    unsigned node = 0;
    if (std::sscanf(entry.filename().c_str(), "node%u", &node) == 1) return node;
  }
  return std::nullopt;
}

bool prefer_node(unsigned node) {
  constexpr unsigned kMaxNodes = 1024;
  constexpr unsigned kWordBits = std::numeric_limits<unsigned long>::digits;
  int mode = MPOL_DEFAULT;
  if (node >= kMaxNodes || syscall(SYS_get_mempolicy, &mode, nullptr, 0UL, nullptr, 0UL) != 0 ||
      mode != MPOL_DEFAULT) {
    return false;
  }
  std::array<unsigned long, kMaxNodes / kWordBits> nodes{};
  nodes[node / kWordBits] = 1UL << (node % kWordBits);
  // The kernel reads one bit less than it is told.
  return syscall(SYS_set_mempolicy, MPOL_PREFERRED, nodes.data(), kMaxNodes + 1UL) == 0;
}

}  // namespace

NumaScope::NumaScope(std::optional<unsigned> cpu) : outer_cpu_(scope_cpu) {
  if (!cpu) return;
  scope_cpu = cpu;
  const std::optional<unsigned> node = node_of(*cpu);
  set_policy_ = node && prefer_node(*node);
}

NumaScope::~NumaScope() {
  scope_cpu = outer_cpu_;
  if (set_policy_) syscall(SYS_set_mempolicy, MPOL_DEFAULT, nullptr, 0UL);
}

std::optional<unsigned> NumaScope::cpu() { return scope_cpu; }

std::optional<unsigned> pinned_cpu() {
  const std::vector<unsigned> cpus = usable_cpus();
  return cpus.size() == 1 ? std::optional(cpus.front()) : std::nullopt;
}

}  // namespace farblock::os
