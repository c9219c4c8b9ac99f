#include "service/admin/admin_sockets.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <set>

#include "os/process/folders.h"
#include "os/random.h"
#include "os/socket/socket.h"

namespace farblock::service {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kAdminSuffix = ".admin";

// Lists the entries of one type, without following links. An unreadable folder has none.
std::vector<fs::path> entries_of(const std::string& folder, fs::file_type type) {
  std::vector<fs::path> paths = os::paths_in(folder);
  std::error_code ignored;
  std::erase_if(paths,
                [&](auto& path) { return fs::symlink_status(path, ignored).type() != type; });
  return paths;
}

// KIND-PID-RANDOM.admin
std::optional<AdminSocket> read_socket_name(const fs::path& path) {
  const std::string name = path.filename();
  AdminSocket socket{.path = path, .kind = name.substr(0, name.find('-'))};
  if (!name.ends_with(kAdminSuffix) || (socket.kind != "target" && socket.kind != "bridge")) {
    return std::nullopt;
  }
  std::from_chars(&name[socket.kind.size() + 1], name.data() + name.size(), socket.pid);
  return socket;
}

}  // namespace

std::string new_admin_socket_name(const std::string& kind) {
  return fmt::format("{}-{}-{:08x}{}", kind, getpid(), static_cast<std::uint32_t>(os::random_id()),
                     kAdminSuffix);
}

std::vector<AdminSocket> scan_admin_sockets(const std::string& folder) {
  std::vector<AdminSocket> live;
  std::vector<AdminSocket> dead;
  // A live stream socket refuses a datagram socket with another error, and its daemon sees nothing.
  const auto is_dead = [](const std::string& path) {
    const auto probe = os::connect_unix(path, SOCK_DGRAM);
    return !probe && probe.error().code == Errc::kRefused;
  };
  for (const fs::path& path : entries_of(folder, fs::file_type::socket)) {
    const auto socket = read_socket_name(path);
    if (socket) (is_dead(socket->path) ? dead : live).push_back(*socket);
  }
  if (dead.empty()) return live;
  // os::UnixListener holds this lock while its new socket still looks dead.
  const os::Fd lock(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (flock(lock.get(), LOCK_EX | LOCK_NB) != 0) return live;
  for (const AdminSocket& socket : dead) {
    if (is_dead(socket.path)) unlink(socket.path.c_str());
  }
  return live;
}

FoundDaemons find_daemons() {
  std::set<std::string> folders;
  for (const std::string& top : os::runtime_folders()) {
    folders.insert(top);
    for (const fs::path& below : entries_of(top, fs::file_type::directory)) folders.insert(below);
  }
  FoundDaemons found;
  for (const std::string& folder : folders) {
    bool is_unreadable = access(folder.c_str(), R_OK | X_OK) != 0 && errno == EACCES;
    for (AdminSocket& socket : scan_admin_sockets(folder)) {
      if (access(socket.path.c_str(), W_OK) != 0 && errno == EACCES) {
        is_unreadable = true;
      } else {
        found.sockets.push_back(std::move(socket));
      }
    }
    if (is_unreadable) found.unreadable.push_back(folder);
  }
  std::sort(found.sockets.begin(), found.sockets.end(), [](const auto& a, const auto& b) {
    return a.kind != b.kind ? a.kind == "target" : a.pid < b.pid;
  });
  return found;
}

}  // namespace farblock::service
