// Derives a disk's name from the machine and the socket.
#include "bridge/names.h"

#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <filesystem>
#include <fstream>

#include "os/error.h"

namespace farblock::bridge {
namespace {

constexpr std::size_t kShownSocketBytes = 32;

std::string first_word_of(const char* path) {
  std::string word;
  std::ifstream(path) >> word;
  return word;
}

std::filesystem::path full_path(const std::string& socket) {
  std::error_code ignored;
  return std::filesystem::weakly_canonical(std::filesystem::absolute(socket, ignored), ignored);
}

// Containers often have no machine id, but a host name of their own.
std::string machine_id() {
  std::string id = first_word_of("/etc/machine-id");
  if (!id.empty()) return id;
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  return host.data();
}

}  // namespace

// FNV-1a.
std::uint64_t stable_hash(std::string_view bytes) {
  std::uint64_t hash = 0xcbf29ce484222325;
  for (const char c : bytes) hash = (hash ^ static_cast<unsigned char>(c)) * 0x100000001b3;
  return hash;
}

std::uint64_t name_id(const SocketOrigin& origin) {
  return stable_hash(fmt::format("{} {} {} {} {}", origin.machine_id, origin.boot_id,
                                 origin.folder_device, origin.folder_inode, origin.path));
}

std::uint64_t name_id(const std::string& socket) {
  const std::filesystem::path path = full_path(socket);
  struct stat folder {};
  stat(path.parent_path().c_str(), &folder);
  return name_id(SocketOrigin{machine_id(), first_word_of("/proc/sys/kernel/random/boot_id"),
                              folder.st_dev, folder.st_ino, path.string()});
}

std::uint64_t former_name_id(const std::string& socket) {
  return stable_hash(machine_id() + full_path(socket).string());
}

std::string initiator_name(const std::string& socket, std::uint64_t id) {
  return fmt::format("bridge-{:016x}-{}", id,
                     printable(full_path(socket).filename().string(), kShownSocketBytes));
}

}  // namespace farblock::bridge
