// Reads a front end's list of mappings.
#include "virtio/vhost_user/peer_memory.h"

#include <sys/socket.h>

#include <fstream>
#include <sstream>
#include <string>

namespace farblock::virtio {

std::optional<ino_t> privately_mapped_file(int socket, std::uint64_t user_address) {
  ucred peer{};
  socklen_t size = sizeof(peer);
  if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) return std::nullopt;
  std::ifstream maps("/proc/" + std::to_string(peer.pid) + "/maps");
  for (std::string line; std::getline(maps, line);) {
    std::istringstream fields(line);
    std::uint64_t start = 0;
    std::uint64_t end = 0;
    char dash = 0;
    fields >> std::hex >> start >> dash >> end;
    if (user_address < start) break;
    if (user_address >= end) continue;
    std::string rights;
    std::string skipped;
    ino_t inode = 0;
    fields >> rights >> skipped >> skipped >> std::dec >> inode;
    if (fields && rights.ends_with('p')) return inode;
  }
  return std::nullopt;
}

}  // namespace farblock::virtio
