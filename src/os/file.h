// Small operations on files and folders. All of them may block.
#pragma once

#include <fcntl.h>
#include <linux/fs.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <string>

#include "os/bytes.h"
#include "os/fd.h"

namespace farblock::os {

/// A path that leads to the open file, even one with no name. It needs /proc.
inline std::string path_of_descriptor(int fd) { return "/proc/self/fd/" + std::to_string(fd); }

inline bool has_file_type(mode_t type, std::string_view path) {
  struct stat status {};
  return stat(std::string(path).c_str(), &status) == 0 && (status.st_mode & S_IFMT) == type;
}

/// The filesystem's number in <linux/magic.h>, or 0 if it is not known.
inline std::uint32_t filesystem_type(int fd) {
  struct statfs filesystem {};
  return fstatfs(fd, &filesystem) == 0 ? static_cast<std::uint32_t>(filesystem.f_type) : 0;
}

/// Opens the folder that holds `path`. On failure the result is not open, and errno says why.
inline Fd open_folder_of(const std::string& path, int mode = O_RDONLY) {
  const std::string folder = path.substr(0, path.rfind('/') + 1) + ".";
  return Fd(open(folder.c_str(), mode | O_DIRECTORY | O_CLOEXEC));
}

/// Reads until `room` is full or the file ends. Returns the bytes read, or -1 and sets errno.
inline ssize_t read_up_to(int fd, void* room, std::size_t room_bytes) {
  std::size_t done = 0;
  while (done < room_bytes) {
    const ssize_t got = read(fd, static_cast<char*>(room) + done, room_bytes - done);
    if (got == 0) break;
    if (got < 0 && errno != EINTR) return -1;
    if (got > 0) done += got;
  }
  return static_cast<ssize_t>(done);
}

/// Waits for room even if `fd` is non-blocking. On failure it returns false, and errno says why.
inline bool write_all(int fd, Bytes bytes) {
  while (!bytes.empty()) {
    const ssize_t done = write(fd, bytes.data(), bytes.size());
    if (done >= 0) {
      bytes = bytes.subspan(done);
    } else if (errno == EAGAIN) {
      pollfd room{fd, POLLOUT, 0};
      poll(&room, 1, -1);
    } else if (errno != EINTR) {
      return false;
    }
  }
  return true;
}

/// Opens a file for writing, and creates it with mode 0600 if it is missing. Once it holds
/// padded_to_a_block() content, overwriting that needs no free space, even on btrfs.
/// On failure the result is not open, and errno says why.
inline Fd open_for_overwriting(const std::string& path, int more_flags = 0) {
  Fd file(open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | more_flags, 0600));
  // Only an empty file on a copy-on-write filesystem accepts this flag.
  int flags = 0;
  if (file && ioctl(file.get(), FS_IOC_GETFLAGS, &flags) == 0) {
    flags |= FS_NOCOW_FL;
    ioctl(file.get(), FS_IOC_SETFLAGS, &flags);
  }
  return file;
}

/// Appends zeros. btrfs stores a shorter file in its metadata, where each change needs space.
inline std::string padded_to_a_block(std::string content) {
  content.resize(round_up(content.size(), 4096));
  return content;
}

}  // namespace farblock::os
