#include "tools/copy/sides.h"

#include <sys/stat.h>
#include <unistd.h>

#include "initiator/address.h"
#include "os/error.h"
#include "os/file.h"
#include "os/text/lists.h"

namespace farblock::tools {
namespace {

bool is_socket(const std::string& path) { return os::has_file_type(S_IFSOCK, path); }

/// Whether a path is more likely a mistyped address: SOCKET, SOCKET/VOLUME, either of them after an
/// unknown transport, or HOST:PORT. A new file of that name would pass for a successful copy.
bool resembles_address(const std::string& path) {
  if (access(path.c_str(), F_OK) == 0) return is_socket(path);
  const std::string first = path.substr(0, path.find('/'));
  const std::size_t colon = first.rfind(':');
  const bool has_colon = colon != std::string::npos;
  const std::string rest = has_colon ? path.substr(colon + 1) : path;
  if (is_socket(rest) || is_socket(rest.substr(0, rest.rfind('/')))) return true;
  return has_colon && colon + 1 < first.size() && first.find_last_not_of("0123456789") == colon;
}

/// Whether a path is more likely a volume's spec, which only the daemons take.
bool resembles_volume_spec(const std::string& path) {
  return (path.starts_with("file:") || path.starts_with("ram:") || path.starts_with("rbd:")) &&
         access(path.c_str(), F_OK) != 0;
}

}  // namespace

Result<std::string> identity_of(const std::string& side, int standard_fd) {
  if (initiator::is_disk_address(side)) {
    const auto address = initiator::DiskAddress::parse(split_at_commas(side).front());
    FARBLOCK_TRY(address);
    return address->to_string();
  }
  if (resembles_volume_spec(side)) {
    return fail(Errc::kInvalidArgument,
                "'{}' is a volume's spec; write vhost:SOCKET for a bridge's disk, a file's path "
                "alone, or ./NAME for a file of that name",
                printable(side));
  }
  if (side != "-" && resembles_address(side)) {
    return fail(Errc::kInvalidArgument,
                "'{}' is neither a file nor an address; write tcp://HOST[:PORT]/VOLUME, "
                "shm:SOCKET/VOLUME or vhost:SOCKET, or ./NAME for a file",
                printable(side));
  }
  struct stat status {};
  if ((side == "-" ? fstat(standard_fd, &status) : stat(side.c_str(), &status)) != 0) return "";
  if (S_ISBLK(status.st_mode)) return fmt::format("device {}", status.st_rdev);
  return S_ISREG(status.st_mode) ? fmt::format("file {} {}", status.st_dev, status.st_ino) : "";
}

Result<ChunkMemory> create_memory_for(const std::string& source, const std::string& destination) {
  std::size_t extra_slots = 0;
  bool shared = false;
  bool may_be_locked = false;
  for (const std::string& side : {source, destination}) {
    if (!initiator::is_disk_address(side)) continue;
    const auto address = initiator::DiskAddress::parse(split_at_commas(side).front());
    FARBLOCK_TRY(address);
    const bool is_tcp = address->scheme == "tcp";
    if (is_tcp) extra_slots += kMaxExtraSlots;
    shared |= !is_tcp;
    // A bridge may pass the memory on to an RDMA device.
    may_be_locked |= !is_tcp && address->scheme != "shm";
  }
  return ChunkMemory::create(may_be_locked ? 0 : extra_slots, shared);
}

}  // namespace farblock::tools
