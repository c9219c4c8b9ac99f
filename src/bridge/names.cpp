#include "bridge/names.h"

#include <sys/stat.h>

#include <filesystem>
#include <fstream>

#include "os/bytes.h"
#include "os/error.h"
#include "os/host.h"

namespace farblock::bridge {
namespace {

constexpr std::size_t kShownSocketBytes = 32;

std::filesystem::path full_path(const std::string& socket) {
  std::error_code ignored;
  return std::filesystem::weakly_canonical(std::filesystem::absolute(socket, ignored), ignored);
}

// Containers often have no machine id, but a host name of their own.
std::string machine_id() {
  std::string id;
  std::ifstream("/etc/machine-id") >> id;
  return id.empty() ? os::host_name() : id;
}

}  // namespace

std::uint64_t name_id(const SocketOrigin& origin) {
  return stable_hash(fmt::format("{} {} {} {} {}", origin.machine_id, origin.boot_id,
                                 origin.folder_device, origin.folder_inode, origin.path));
}

std::uint64_t name_id(const std::string& socket) {
  const std::filesystem::path path = full_path(socket);
  struct stat folder {};
  stat(path.parent_path().c_str(), &folder);
  return name_id(
      SocketOrigin{machine_id(), os::boot_id(), folder.st_dev, folder.st_ino, path.string()});
}

std::uint64_t former_name_id(const std::string& socket) {
  return stable_hash(machine_id() + full_path(socket).string());
}

std::string initiator_name(const std::string& socket, std::uint64_t id) {
  return fmt::format("bridge-{:016x}-{}", id,
                     printable(full_path(socket).filename().string(), kShownSocketBytes));
}

}  // namespace farblock::bridge
