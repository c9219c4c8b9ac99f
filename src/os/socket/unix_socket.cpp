// Unix sockets, and accepting connections.
#include <fcntl.h>
#include <grp.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <charconv>
#include <cstring>
#include <mutex>
#include <thread>

#include "os/error.h"
#include "os/file.h"
#include "os/socket/socket.h"

namespace farblock::os {
namespace {

constexpr std::size_t kMaxFds = 32;
constexpr int kSocketFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;

bool is_abstract(const std::string& path) { return path.starts_with('@'); }

struct UnixAddress {
  sockaddr_un name{.sun_family = AF_UNIX};
  socklen_t size = 0;
  Fd folder;  // A long path is named through this descriptor.

  [[nodiscard]] const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&name); }
};

Result<UnixAddress> address_of(const std::string& path) {
  UnixAddress address;
  std::string name = path;
  if (name.size() >= sizeof(address.name.sun_path) && !is_abstract(path)) {
    address.folder = open_folder_of(path, O_PATH);
    if (!address.folder) return fail_errno("cannot open the folder of socket {}", path);
    name = path_of_descriptor(address.folder.get()) + "/" + path.substr(path.rfind('/') + 1);
  }
  if (name.empty() || name.size() >= sizeof(address.name.sun_path)) {
    return fail(Errc::kInvalidArgument, "'{}' cannot name a socket; use a name of 1 to 80 bytes",
                path);
  }
  std::memcpy(address.name.sun_path, name.data(), name.size());
  if (is_abstract(path)) address.name.sun_path[0] = '\0';
  address.size = offsetof(sockaddr_un, sun_path) + name.size();
  return address;
}

// Keeps two processes from both finding a socket dead and each replacing it. A folder that cannot
// be locked within a moment is used without the lock.
Fd lock_folder_of(const std::string& path) {
  Fd folder = open_folder_of(path);
  for (int tries = 0; tries < 100; ++tries) {
    if (flock(folder.get(), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) break;
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  return folder;
}

Result<> remove_if_dead(const std::string& path, const UnixAddress& address) {
  struct stat status {};
  if (lstat(path.c_str(), &status) != 0) return {};
  if (!S_ISSOCK(status.st_mode)) {
    return fail(Errc::kBusy, "{} exists and is not a socket; choose another path", path);
  }
  // A datagram probe tells live from dead by its error, and the live owner sees no connection.
  const Fd probe(socket(AF_UNIX, SOCK_DGRAM | kSocketFlags, 0));
  if (!probe) return fail_errno("cannot create a socket");
  if (connect(probe.get(), address.get(), address.size) == 0 || errno == EPROTOTYPE) {
    return fail(Errc::kBusy, "a running process listens on {}; stop it, or choose another path",
                path);
  }
  if (errno != ECONNREFUSED || unlink(path.c_str()) != 0) {
    return fail_errno("cannot replace socket {}", path);
  }
  return {};
}

constexpr auto kSameGroup = static_cast<gid_t>(-1);

Result<gid_t> checked_group(const SocketAccess& access) {
  if (access.mode > ACCESSPERMS) {
    return fail(Errc::kInvalidArgument, "a socket's mode cannot be {:04o}; write one such as 0660",
                access.mode);
  }
  const std::string& name = access.group;
  if (name.empty()) return kSameGroup;
  group entry{};
  group* found = nullptr;
  std::vector<char> buffer(4096);
  while (getgrnam_r(name.c_str(), &entry, buffer.data(), buffer.size(), &found) == ERANGE) {
    buffer.resize(2 * buffer.size());
  }
  if (found != nullptr) return found->gr_gid;
  gid_t number = 0;
  const auto [stop, problem] = std::from_chars(name.data(), name.data() + name.size(), number);
  if (problem == std::errc() && stop == name.data() + name.size() && number != kSameGroup) {
    return number;
  }
  return fail(Errc::kNotFound, "there is no group '{}'; `getent group` lists them",
              printable(name));
}

// The group goes first, so that the mode never applies to another.
Result<> apply_access(const std::string& path, const SocketAccess& access, gid_t group) {
  if (group != kSameGroup && lchown(path.c_str(), static_cast<uid_t>(-1), group) != 0) {
    return fail(errc_from_errno(errno),
                "cannot give socket {} to group '{}'; run as a member of that group", path,
                printable(access.group));
  }
  if (fchmodat(AT_FDCWD, path.c_str(), access.mode, AT_SYMLINK_NOFOLLOW) != 0) {
    return fail_errno("cannot set the mode of socket {}", path);
  }
  return {};
}

// Any user can take an abstract name while its server is down. A real server admits only its own
// user and root, so only root has a reason to go on with another user's.
Result<> check_abstract_server(const Fd& socket, const std::string& path) {
  const uid_t server = peer_credentials(socket.get()).uid;
  if (geteuid() == 0 || is_own_user_or_root(server)) return {};
  return fail(Errc::kAccessDenied,
              "abstract socket {} belongs to user {}; to use another user's server, give it a path",
              path, server);
}

Fd open_spare() { return Fd(open("/dev/null", O_RDONLY | O_CLOEXEC)); }

}  // namespace

Result<> check(const SocketAccess& access) {
  FARBLOCK_TRY(checked_group(access));
  return {};
}

Result<UnixListener> UnixListener::open(const std::string& path, int type,
                                        const SocketAccess& access) {
  const auto group = checked_group(access);
  FARBLOCK_TRY(group);
  const bool is_default = access == SocketAccess{};
  if (is_abstract(path) && !is_default) {
    return fail(Errc::kInvalidArgument, "abstract socket {} has no mode or group; give a path",
                path);
  }
  const auto address = address_of(path);
  FARBLOCK_TRY(address);
  Fd lock;
  if (!is_abstract(path)) {
    lock = lock_folder_of(path);
    FARBLOCK_TRY(remove_if_dead(path, *address));
  }
  Fd fd(socket(AF_UNIX, type | kSocketFlags, 0));
  // bind() gives the file the socket's mode, so no moment passes in which others could connect.
  if (!fd || fchmod(fd.get(), S_IRUSR | S_IWUSR) != 0 ||
      bind(fd.get(), address->get(), address->size) != 0) {
    return fail_errno("cannot listen on {}", path);
  }
  struct stat status {};
  if (!is_abstract(path)) lstat(path.c_str(), &status);
  UnixListener listener(std::move(fd), path, status.st_ino);
  if (!is_default) FARBLOCK_TRY(apply_access(path, access, *group));
  if (listen(listener.fd(), SOMAXCONN) != 0) return fail_errno("cannot listen on {}", path);
  return listener;
}

UnixListener::~UnixListener() {
  if (!fd_ || inode_ == 0) return;
  const std::string path = folder_.resolve(path_);
  struct stat status {};
  if (lstat(path.c_str(), &status) == 0 && status.st_ino == inode_) unlink(path.c_str());
}

Result<Fd> accept_connection(int listener) {
  static std::mutex spare_mutex;
  static Fd spare = open_spare();
  Fd fd(accept4(listener, nullptr, nullptr, kSocketFlags));
  if (fd || errno == EAGAIN || errno == ECONNABORTED || errno == EINTR) return fd;
  const Error cause = errno_error(errno);
  if (cause.code == Errc::kNoResources) {
    const std::lock_guard lock(spare_mutex);
    spare.reset();
    Fd(accept4(listener, nullptr, nullptr, kSocketFlags)).reset();
    spare = open_spare();
  }
  return fail(cause, "cannot accept a connection");
}

Result<Fd> connect_unix(const std::string& path, int type) {
  const auto address = address_of(path);
  FARBLOCK_TRY(address);
  Fd fd(socket(AF_UNIX, type | kSocketFlags, 0));
  if (!fd) return fail_errno("cannot create a socket");
  if (connect(fd.get(), address->get(), address->size) == 0) {
    if (is_abstract(path)) FARBLOCK_TRY(check_abstract_server(fd, path));
    return fd;
  }
  switch (errno) {
    case ENOENT:
    case ECONNREFUSED:
      return fail(Errc::kRefused, "nothing listens on {}; start the server first", path);
    case EPROTOTYPE:
      return fail(
          Errc::kProtocol,
          "{} is another kind of server's socket; a target's is shm:, a bridge's vhost:", path);
    case EAGAIN: return fail(Errc::kBusy, "the server on {} is not taking connections", path);
    default: return fail_errno("cannot connect to {}", path);
  }
}

Result<std::size_t> send_with_fds(int socket, Bytes bytes, std::span<const int> fds) {
  FARBLOCK_ASSERT(fds.size() <= kMaxFds);
  iovec data{const_cast<std::byte*>(bytes.data()), bytes.size()};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(kMaxFds * sizeof(int))> control{};
  msghdr message{.msg_iov = &data, .msg_iovlen = 1};
  if (!fds.empty()) {
    message.msg_control = control.data();
    message.msg_controllen = CMSG_SPACE(fds.size_bytes());
    cmsghdr* header = CMSG_FIRSTHDR(&message);
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    header->cmsg_len = CMSG_LEN(fds.size_bytes());
    std::memcpy(CMSG_DATA(header), fds.data(), fds.size_bytes());
  }
  const ssize_t sent = sendmsg(socket, &message, MSG_NOSIGNAL | MSG_DONTWAIT);
  if (sent >= 0) return static_cast<std::size_t>(sent);
  if (errno == EAGAIN) return fail(Errc::kQueueFull, "the peer is not reading");
  return fail_errno("cannot send");
}

Result<std::size_t> receive_with_fds(int socket, std::span<std::byte> bytes, std::vector<Fd>& fds) {
  iovec data{bytes.data(), bytes.size()};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(kMaxFds * sizeof(int))> control{};
  msghdr message{.msg_iov = &data,
                 .msg_iovlen = 1,
                 .msg_control = control.data(),
                 .msg_controllen = control.size()};
  const ssize_t got = recvmsg(socket, &message, MSG_CMSG_CLOEXEC | MSG_DONTWAIT);
  if (got < 0) {
    if (errno == EAGAIN || errno == EINTR) return 0;
    return fail_errno("cannot receive");
  }
  for (cmsghdr* header = CMSG_FIRSTHDR(&message); header != nullptr;
       header = CMSG_NXTHDR(&message, header)) {
    if (header->cmsg_level != SOL_SOCKET || header->cmsg_type != SCM_RIGHTS) continue;
    Bytes list(reinterpret_cast<std::byte*>(CMSG_DATA(header)), header->cmsg_len - CMSG_LEN(0));
    while (const auto fd = take<int>(list)) fds.emplace_back(*fd);
  }
  if (got == 0) return fail(Errc::kDisconnected, "the peer closed the connection");
  if ((message.msg_flags & MSG_CTRUNC) != 0) {
    return fail(Errc::kNoResources,
                "descriptors were lost: the peer sent too many, or `ulimit -n` is too low");
  }
  return static_cast<std::size_t>(got);
}

}  // namespace farblock::os
