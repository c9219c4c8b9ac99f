#include "blocklist.h"

#include <algorithm>
#include <chrono>
#include <ctime>
#include <sstream>

namespace farblock::volume::rbd {
namespace {

constexpr std::chrono::seconds kFenceFor = std::chrono::years(5);
// An entry that has this much left is not replaced.
constexpr std::chrono::seconds kLongEnough = std::chrono::weeks(1);

// The address may come from the image's metadata. With the nonce 0 it would stand for a whole host.
Result<> change_entry(rados_t rados, const std::string& address, const std::string& fields) {
  if (address.find_first_not_of("0123456789abcdef.:[]/") != std::string::npos ||
      address.find_first_of("123456789", address.find('/')) == std::string::npos) {
    return fail(Errc::kInvalidArgument, "'{}' is not the address of a Ceph client",
                printable(address));
  }
  const std::string command =
      fmt::format(R"({{"prefix": "osd blocklist", "addr": "{}", {}}})", address, fields);
  FARBLOCK_TRY(monitor_command(rados, command, "blocklist the last writer"));
  // An OSD that hears from us has to fetch that map too, before it answers.
  return check(rados_wait_for_latest_osdmap(rados), "fetch the cluster's map");
}

Result<> add_to_blocklist(rados_t rados, const std::string& address) {
  return change_entry(rados, address,
                      fmt::format(R"("blocklistop": "add", "expire": {}.0)", kFenceFor.count()));
}

// Zero if it has no entry. Each line is like "192.0.2.1:0/4711 2024-05-01T12:00:00.000000+0200".
Result<std::chrono::seconds> time_left_on_blocklist(rados_t rados, const std::string& address) {
  const auto list =
      monitor_command(rados, R"({"prefix": "osd blocklist ls"})", "read the blocklist");
  FARBLOCK_TRY(list);
  std::istringstream lines(*list);
  for (std::string line; std::getline(lines, line);) {
    if (!line.starts_with(address + ' ')) continue;
    std::tm end{};
    const char* const rest = strptime(line.c_str() + address.size(), " %Y-%m-%dT%H:%M:%S", &end);
    const std::size_t zone = line.find_last_of("+-");
    if (rest == nullptr || strptime(line.c_str() + zone, "%z", &end) == nullptr) {
      return fail(Errc::kProtocol, "cannot read the blocklist's entry '{}'", printable(line));
    }
    const std::time_t offset = end.tm_gmtoff;
    return std::chrono::seconds(std::max<std::time_t>(timegm(&end) - offset - time(nullptr), 0));
  }
  return std::chrono::seconds(0);
}

}  // namespace

Result<> fence_client(rados_t rados, const std::string& address) {
  // The monitors keep the first entry for an address, and say nothing of it.
  FARBLOCK_TRY(add_to_blocklist(rados, address));
  const auto left = time_left_on_blocklist(rados, address);
  FARBLOCK_TRY(left);
  if (*left >= kLongEnough) return {};
  // A write that lands between these two steps comes before those of the next writer.
  const Result<> removed = change_entry(rados, address, R"("blocklistop": "rm")");
  if (!removed && removed.error().code == Errc::kAccessDenied) {
    return fail(
        Errc::kAccessDenied,
        "its last target, the Ceph client {0}, is blocklisted for only {1} s more and could "
        "then write again; wait that long, or run `ceph osd blocklist rm {0}`, so that it "
        "can be blocklisted anew",
        address, left->count());
  }
  FARBLOCK_TRY(removed);
  return add_to_blocklist(rados, address);
}

Result<bool> is_fenced_client(rados_t rados, const std::string& address) {
  const auto left = time_left_on_blocklist(rados, address);
  FARBLOCK_TRY(left);
  return *left > kFenceFor / 5;
}

}  // namespace farblock::volume::rbd
