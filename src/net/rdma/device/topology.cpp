#include "net/rdma/device/topology.h"

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <string>

#include "net/host.h"
#include "os/process/folders.h"

namespace farblock::net::rdma {
namespace {

std::filesystem::path sysfs_path(const Device& device) {
  return device.context()->device->ibdev_path;
}

bool is_under_interface(const Device& device, const std::string& interface) {
  constexpr std::string_view kLower = "lower_";
  std::error_code error;
  // A card shares its PCI function with its interfaces, and a software device names its own.
  if (std::filesystem::exists(sysfs_path(device) / "device/net" / interface, error) ||
      first_word_in(sysfs_path(device) / "parent") == interface) {
    return true;
  }
  return std::ranges::any_of(os::paths_in("/sys/class/net/" + interface), [&](const auto& entry) {
    const std::string name = entry.filename();
    return name.starts_with(kLower) && is_under_interface(device, name.substr(kLower.size()));
  });
}

}  // namespace

bool can_have_address(const Device& device, const os::IpAddress& address) {
  const std::string interface = interface_with(address);
  return !interface.empty() && is_under_interface(device, interface);
}

std::vector<unsigned> parse_cpu_list(std::string_view text) {
  std::vector<unsigned> cpus;
  const char* const end = text.data() + text.size();
  bool in_range = false;
  for (const char* next = text.data(); next < end;) {
    unsigned cpu = 0;
    const auto [stop, error] = std::from_chars(next, end, cpu);
    if (error != std::errc()) break;
    for (unsigned each = in_range ? cpus.back() + 1 : cpu; each < cpu; ++each) cpus.push_back(each);
    cpus.push_back(cpu);
    if (stop == end) break;
    in_range = *stop == '-';
    next = stop + 1;
  }
  return cpus;
}

unsigned interrupt_rank(std::span<const unsigned> local, unsigned cpu) {
  const auto position = std::ranges::lower_bound(local, cpu);
  const auto local_below = static_cast<unsigned>(position - local.begin());
  if (position != local.end() && *position == cpu) return local_below;
  return static_cast<unsigned>(local.size()) + cpu - local_below;
}

int vector_for(const Device& device, unsigned cpu) {
  const std::vector<unsigned> local =
      parse_cpu_list(first_word_in(sysfs_path(device) / "device/local_cpulist"));
  return static_cast<int>(interrupt_rank(local, cpu) % device.completion_vectors());
}

}  // namespace farblock::net::rdma
