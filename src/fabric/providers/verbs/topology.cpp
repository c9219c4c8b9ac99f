// Reading a device's surroundings from sysfs.
#include "fabric/providers/verbs/topology.h"

#include <ifaddrs.h>

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <fstream>
#include <string>

namespace farblock::fabric::verbs {
namespace {

std::filesystem::path folder_of(const Device& device) {
  return device.context()->device->ibdev_path;
}

std::string first_word_in(const std::filesystem::path& file) {
  std::string word;
  std::ifstream(file) >> word;
  return word;
}

std::string interface_with(const os::IpAddress& address) {
  ifaddrs* interfaces = nullptr;
  if (getifaddrs(&interfaces) != 0) return {};
  std::string name;
  for (const ifaddrs* entry = interfaces; entry != nullptr; entry = entry->ifa_next) {
    const sockaddr* raw = entry->ifa_addr;
    if (raw != nullptr && raw->sa_family == address.family() &&
        os::IpAddress::from(raw).host() == address.host()) {
      name = entry->ifa_name;
    }
  }
  freeifaddrs(interfaces);
  return name.substr(0, name.find(':'));  // An address may have a label, as in bond0:1.
}

bool lies_under(const Device& device, const std::string& interface) {
  namespace fs = std::filesystem;
  constexpr std::string_view kLower = "lower_";
  std::error_code error;
  // A card shares its PCI function with its interfaces, and a software device names its own.
  if (fs::exists(folder_of(device) / "device/net" / interface, error) ||
      first_word_in(folder_of(device) / "parent") == interface) {
    return true;
  }
  for (fs::directory_iterator entry("/sys/class/net/" + interface, error);
       !error && entry != fs::directory_iterator(); entry.increment(error)) {
    const std::string name = entry->path().filename();
    if (name.starts_with(kLower) && lies_under(device, name.substr(kLower.size()))) return true;
  }
  return false;
}

}  // namespace

bool can_have_address(const Device& device, const os::IpAddress& address) {
  const std::string interface = interface_with(address);
  return !interface.empty() && lies_under(device, interface);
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
  const auto place = std::ranges::lower_bound(local, cpu);
  const auto local_below = static_cast<unsigned>(place - local.begin());
  if (place != local.end() && *place == cpu) return local_below;
  return static_cast<unsigned>(local.size()) + cpu - local_below;
}

int vector_for(const Device& device, unsigned cpu) {
  const std::vector<unsigned> local =
      parse_cpu_list(first_word_in(folder_of(device) / "device/local_cpulist"));
  return static_cast<int>(interrupt_rank(local, cpu) % device.completion_vectors());
}

}  // namespace farblock::fabric::verbs
