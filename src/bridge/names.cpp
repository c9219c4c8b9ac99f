// Derives a disk's names from the machine, the socket and the address.
#include "bridge/names.h"

#include <unistd.h>

#include <array>
#include <filesystem>
#include <fstream>

#include "os/error.h"
#include "virtio/blk.h"

namespace farblock::bridge {
namespace {

constexpr std::size_t kShownSocketBytes = 32;

// FNV-1a: it must give the same in every build, which std::hash does not promise.
std::uint64_t stable_hash(std::string_view text) {
  std::uint64_t hash = 0xcbf29ce484222325;
  for (const char c : text) hash = (hash ^ static_cast<unsigned char>(c)) * 0x100000001b3;
  return hash;
}

// Containers often have no machine id, but a host name of their own.
std::string machine_id() {
  std::string id;
  std::ifstream("/etc/machine-id") >> id;
  if (!id.empty()) return id;
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  return host.data();
}

}  // namespace

std::string initiator_name(const std::string& socket) {
  std::error_code ignored;
  const auto path =
      std::filesystem::weakly_canonical(std::filesystem::absolute(socket, ignored), ignored);
  return fmt::format("bridge-{:016x}-{}", stable_hash(machine_id() + path.string()),
                     printable(path.filename().string(), kShownSocketBytes));
}

std::string serial_number(const std::string& address, bool in_ram) {
  return fmt::format("{}{:012x}", in_ram ? virtio::blk::kRamSerialPrefix : "fb-vol-",
                     stable_hash(address) >> 16);
}

}  // namespace farblock::bridge
