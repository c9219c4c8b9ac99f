#include "service/admin/disk_requests.h"

#include <algorithm>

#include "os/bytes.h"
#include "os/error.h"
#include "os/text/lists.h"
#include "service/admin/admin_client.h"
#include "service/config/value.h"
#include "service/config/volume_conflicts.h"
#include "service/log/log_text.h"

namespace farblock::service {
namespace {

// "disk ID" is answered with "local", "addresses" and "size_bytes".
constexpr std::string_view kFindDiskRequest = "disk ";
// "resize ID BYTES" is answered with "size_bytes".
constexpr std::string_view kResizeDiskRequest = "resize ";
// Longer than the bridge waits for the storage.
constexpr Duration kResizeAnswerWithin = std::chrono::seconds(60);

// The bridge and the command may have different working folders, and different mounts.
std::string socket_id(const std::string& socket) {
  const std::string identity =
      socket.starts_with('@') ? socket : file_identity(socket, FileMatch::kByInode);
  return fmt::format("{:016x}", stable_hash(identity));
}

}  // namespace

std::optional<Json> answer_disk_request(std::string_view request, const StatusSource& status,
                                        const ResizeDisk& resize, const std::stop_token& stop) {
  const bool only_finds = request.starts_with(kFindDiskRequest);
  if (!only_finds && !request.starts_with(kResizeDiskRequest)) return std::nullopt;
  request.remove_prefix(request.find(' ') + 1);
  const auto bridge = std::get<BridgeStatus>(status().daemon);
  const auto disk = std::ranges::find_if(bridge.disks, [&](const bridge::DiskStatus& each) {
    return request.starts_with(socket_id(each.socket));
  });
  if (disk == bridge.disks.end()) return Json::object({{"error", "the bridge has no such disk"}});
  if (only_finds) {
    return Json::object({{"local", bridge.volumes.contains(disk->socket)},
                         {"addresses", Json::array(disk->addresses)},
                         {"size_bytes", disk->size_bytes}});
  }
  auto size = read_count(std::string(request.substr(request.rfind(' ') + 1)), 1, UINT64_MAX);
  if (size) size = resize(disk->socket, *size, stop);
  if (!size) return Json::object({{"error", size.error().message}});
  return Json::object({{"size_bytes", *size}});
}

Result<LocalDisk> find_local_disk(const std::string& socket, Duration timeout) {
  std::vector<AdminSocket> bridges = find_daemons().sockets;
  std::erase_if(bridges, [](const AdminSocket& daemon) { return daemon.kind != "bridge"; });
  const std::string id = socket_id(socket);
  const auto answers = query_daemons(bridges, std::string(kFindDiskRequest) + id, timeout);
  for (std::size_t i = 0; i < answers.size(); ++i) {
    if (!answers[i]) continue;
    const Json& disk = *answers[i];
    if (disk["local"].is_true()) return LocalDisk{bridges[i], id, disk["size_bytes"].count()};
    return fail(Errc::kUnsupported, "a target serves this disk; give its address, {}",
                one_line(join(texts_of(disk["addresses"].items(), &Json::text), ",")));
  }
  return fail(Errc::kNotFound,
              "no bridge of yours answers for this socket; run this as the bridge's user (for the "
              "packaged service, as root), and see `farblock status`");
}

Result<std::uint64_t> resize_local_disk(const LocalDisk& disk, std::uint64_t size_bytes) {
  const std::string request =
      fmt::format("{}{} {}", kResizeDiskRequest, disk.socket_id, size_bytes);
  const Result<Json> answer = query_daemons({disk.bridge}, request, kResizeAnswerWithin).front();
  FARBLOCK_TRY(answer);
  return (*answer)["size_bytes"].count();
}

}  // namespace farblock::service
