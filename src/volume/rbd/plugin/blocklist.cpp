// Writes the monitors' blocklist commands, and reads their answers.
#include "blocklist.h"

#include <algorithm>
#include <ctime>
#include <sstream>

namespace farblock::volume::rbd {
namespace {

Result<std::string> ask_monitors(rados_t rados, const std::string& json, const char* action) {
  const char* command = json.c_str();
  char* output = nullptr;
  std::size_t size = 0;
  const int returned =
      rados_mon_command(rados, &command, 1, "", 0, &output, &size, nullptr, nullptr);
  std::string answer = output != nullptr ? std::string(output, size) : std::string();
  rados_buffer_free(output);
  if (returned == -EACCES || returned == -EPERM) {
    return fail(Errc::kAccessDenied, "Ceph's user may not {}; it needs mon 'profile rbd'", action);
  }
  FARBLOCK_TRY(check(returned, action));
  return answer;
}

// The address may come from the image's metadata. With the nonce 0 it would stand for a whole host.
Result<> change_entry(rados_t rados, const std::string& address, const std::string& fields) {
  if (address.find_first_not_of("0123456789abcdef.:[]/") != std::string::npos ||
      address.find_first_of("123456789", address.find('/')) == std::string::npos) {
    return fail(Errc::kInvalidArgument, "'{}' is not the address of a Ceph client",
                printable(address));
  }
  const std::string command =
      fmt::format(R"({{"prefix": "osd blocklist", "addr": "{}", {}}})", address, fields);
  FARBLOCK_TRY(ask_monitors(rados, command, "blocklist the last writer"));
  // An OSD that hears from us has to fetch that map too, before it answers.
  return check(rados_wait_for_latest_osdmap(rados), "fetch the cluster's map");
}

}  // namespace

Result<> add_to_blocklist(rados_t rados, const std::string& address, std::chrono::seconds time) {
  return change_entry(rados, address,
                      fmt::format(R"("blocklistop": "add", "expire": {}.0)", time.count()));
}

Result<> remove_from_blocklist(rados_t rados, const std::string& address) {
  return change_entry(rados, address, R"("blocklistop": "rm")");
}

// Each line is like "192.0.2.1:0/4711 2024-05-01T12:00:00.000000+0200".
Result<std::chrono::seconds> time_left_on_blocklist(rados_t rados, const std::string& address) {
  const auto list = ask_monitors(rados, R"({"prefix": "osd blocklist ls"})", "read the blocklist");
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

}  // namespace farblock::volume::rbd
