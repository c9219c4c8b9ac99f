#include "volume/identity/storage_id.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <linux/btrfs.h>
#include <linux/fs.h>
#include <linux/loop.h>
#include <linux/magic.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/vfs.h>
#include <unistd.h>
#include <xxhash.h>

#include <array>
#include <optional>
#include <sstream>

#include "os/bytes.h"
#include "os/file.h"
#include "os/host.h"
#include "os/random.h"

namespace farblock::volume {
namespace {

std::string first_line_of(const std::string& path) {
  const os::Fd file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  std::array<char, 4096> text;
  const ssize_t got = read(file.get(), text.data(), text.size());
  const std::string whole(text.data(), got > 0 ? got : 0);
  return whole.substr(0, whole.find('\n'));
}

struct statx status_of(int fd) {
  struct statx status {};
  statx(fd, "", AT_EMPTY_PATH, STATX_TYPE | STATX_INO | STATX_BTIME, &status);
  return status;
}

struct SysfsDevice {
  SysfsDevice(unsigned major, unsigned minor)
      : number(fmt::format("{}:{}", major, minor)),
        folder("/sys/dev/block/" + number + "/"),
        partition_start(first_line_of(folder + "start")),
        disk_folder(partition_start.empty() ? folder : folder + "../") {}
  explicit SysfsDevice(const struct statx& node)
      : SysfsDevice(node.stx_rdev_major, node.stx_rdev_minor) {}

  [[nodiscard]] std::string disk_id() const {
    for (const char* name : {"wwid", "device/wwid", "dm/uuid", "md/uuid", "serial"}) {
      if (std::string id = first_line_of(disk_folder + name); !id.empty()) return id;
    }
    return "";
  }

  // The name is the one that the file has for whoever set the device up, and may be another file's
  // here. O_NONBLOCK, or a named pipe would hang.
  [[nodiscard]] os::Fd open_backing_file() const {
    return os::Fd(::open(first_line_of(disk_folder + "loop/backing_file").c_str(),
                         O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY));
  }

  // Empty if it has no id and `backing`, which `describe` is for, is not open.
  [[nodiscard]] std::string describe_disk(const os::Fd& backing, auto describe) const {
    std::string id = disk_id();
    if (!id.empty() || !backing) return id;
    return describe(backing.get()) + " from " + first_line_of(disk_folder + "loop/offset");
  }

  std::string number;
  std::string folder;
  std::string partition_start;  // Empty for a whole disk.
  std::string disk_folder;
};

// The generation tells a reused inode from its last use, within one tick of the clock.
std::string describe_inode(int fd, const struct statx& status) {
  long generation = 0;
  ioctl(fd, FS_IOC_GETVERSION, &generation);
  return fmt::format("file {}.{}", status.stx_ino, generation);
}

std::string describe_birth(const struct statx& status) {
  if ((status.stx_mask & STATX_BTIME) == 0) return "";
  return fmt::format("born {}.{}", status.stx_btime.tv_sec, status.stx_btime.tv_nsec);
}

std::string describe_file_briefly(int fd) {
  const struct statx status = status_of(fd);
  std::string origin = describe_birth(status);
  if (origin.empty()) origin = fmt::format("on {}:{}", status.stx_dev_major, status.stx_dev_minor);
  return describe_inode(fd, status) + " " + origin;
}

// A snapshot has its original's inode numbers and birth times; only its subvolume differs.
std::string btrfs_id(int fd) {
  constexpr std::uint64_t kRootInode = 256;  // Looking this one up needs no privilege.
  btrfs_ioctl_fs_info_args filesystem{};
  btrfs_ioctl_ino_lookup_args subvolume{.objectid = kRootInode};
  if (ioctl(fd, BTRFS_IOC_FS_INFO, &filesystem) != 0 ||
      ioctl(fd, BTRFS_IOC_INO_LOOKUP, &subvolume) != 0) {
    return "";
  }
  return fmt::format("{} subvolume {}", raw_text_of(filesystem.fsid), subvolume.treeid);
}

// XFS_IOC_FSGEOMETRY_V1, whose header comes with xfsprogs and not with Linux.
std::string xfs_id(int fd) {
  struct Geometry {
    std::array<std::uint64_t, 8> sizes;
    std::array<char, 16> uuid;
    std::array<std::uint32_t, 7> layout;
  } geometry{};
  return ioctl(fd, _IOR('X', 100, Geometry), &geometry) == 0 ? raw_text_of(geometry.uuid) : "";
}

// Empty unless it is known to outlast a remount. Many a filesystem's f_fsid is its device's number.
std::string filesystem_id(int fd) {
  constexpr long kZfsMagic = 0x2fc12fc1;
  struct statfs filesystem {};
  if (fstatfs(fd, &filesystem) != 0) return "";
  switch (filesystem.f_type) {
    case BTRFS_SUPER_MAGIC: return btrfs_id(fd);
    case XFS_SUPER_MAGIC: return xfs_id(fd);
    case EXT4_SUPER_MAGIC:
    case EROFS_SUPER_MAGIC_V1:
    case kZfsMagic: return raw_text_of(filesystem.f_fsid);
    default: return "";
  }
}

// Holds the server's own handle, which names the file for as long as it exists. Empty off NFS.
std::string nfs_handle(int fd) {
  if (os::filesystem_type(fd) != NFS_SUPER_MAGIC) return "";
  alignas(file_handle) std::array<char, sizeof(file_handle) + MAX_HANDLE_SZ> buffer{};
  auto* const handle = reinterpret_cast<file_handle*>(buffer.data());
  handle->handle_bytes = MAX_HANDLE_SZ;
  int mount = 0;
  if (name_to_handle_at(fd, "", handle, &mount, AT_EMPTY_PATH) != 0) return "";
  return {buffer.data(), sizeof(file_handle) + handle->handle_bytes};
}

// Empty if only its device's number could tell it from a file of another filesystem.
std::string describe_file(int fd) {
  if (std::string handle = nfs_handle(fd); !handle.empty()) return handle;
  const struct statx status = status_of(fd);
  std::string origin = describe_birth(status) + filesystem_id(fd);
  if (origin.empty()) {
    const SysfsDevice device(status.stx_dev_major, status.stx_dev_minor);
    origin = device.describe_disk(device.open_backing_file(), describe_file_briefly);
    if (origin.empty()) return "";
    origin += " at " + device.partition_start;
  }
  return describe_inode(fd, status) + " " + origin;
}

std::optional<loop_info64> loop_status_of(int fd, const SysfsDevice& device) {
  loop_info64 loop{};
  // Other drivers may log an ioctl that they do not know.
  if (access((device.disk_folder + "loop").c_str(), F_OK) != 0 ||
      ioctl(fd, LOOP_GET_STATUS64, &loop) != 0) {
    return std::nullopt;
  }
  return loop;
}

os::Fd open_true_backing_file(int fd, const SysfsDevice& device) {
  const auto loop = loop_status_of(fd, device);
  os::Fd backing = device.open_backing_file();
  struct stat status {};
  if (!loop || fstat(backing.get(), &status) != 0 || !S_ISREG(status.st_mode) ||
      status.st_dev != loop->lo_device || status.st_ino != loop->lo_inode) {
    return {};
  }
  return backing;
}

StorageId identify_file(int fd) {
  const std::uint64_t brief = hash_of(describe_file_briefly(fd));
  const std::string full = describe_file(fd);
  // As on tmpfs before Linux 5.18. Other filesystems give each inode a random generation.
  const bool is_common =
      os::filesystem_type(fd) == TMPFS_MAGIC && describe_birth(status_of(fd)).empty();
  if (full.empty()) return {brief, brief, "a remount or a reboot", is_common};
  return {hash_of(full), brief, {}, is_common};
}

StorageId identify_device(int fd, const SysfsDevice& device) {
  const auto hash = [&](const std::string& disk) {
    return hash_of(fmt::format("device {} at {}", disk, device.partition_start));
  };
  const std::string brief = device.describe_disk(device.open_backing_file(), describe_file_briefly);
  const std::uint64_t default_identity = hash(brief.empty() ? device.number : brief);
  const std::string full = device.describe_disk(
      open_true_backing_file(fd, device),
      [](int backing) { return raw_text_of(identify_file(backing).record_id); });
  if (!full.empty()) return {hash(full), default_identity};
  return {hash(raw_text_of(device_instance_of(fd))), default_identity,
          "a reboot, or when it is attached anew", brief.empty()};
}

}  // namespace

std::uint64_t hash_of(std::string_view text) { return XXH64(text.data(), text.size(), 0) | 1; }

StorageId identify(int fd) {
  const struct statx status = status_of(fd);
  return S_ISBLK(status.stx_mode) ? identify_device(fd, SysfsDevice(status)) : identify_file(fd);
}

os::Fd open_whole_backing_file(int fd) {
  const SysfsDevice device(status_of(fd));
  const auto loop = loop_status_of(fd, device);
  if (!loop || loop->lo_offset != 0 || loop->lo_sizelimit != 0 || !device.partition_start.empty()) {
    return {};
  }
  return open_true_backing_file(fd, device);
}

std::filesystem::path mount_point_of(std::filesystem::path path) {
  for (; path.has_relative_path(); path = path.parent_path()) {
    struct statx own {};
    struct statx parent {};
    if (statx(AT_FDCWD, path.c_str(), 0, 0, &own) != 0 ||
        statx(AT_FDCWD, path.parent_path().c_str(), 0, 0, &parent) != 0) {
      continue;
    }
    // Linux has the attribute since 5.8.
    const bool is_root = (own.stx_attributes_mask & STATX_ATTR_MOUNT_ROOT) != 0
                             ? (own.stx_attributes & STATX_ATTR_MOUNT_ROOT) != 0
                             : own.stx_dev_major != parent.stx_dev_major ||
                                   own.stx_dev_minor != parent.stx_dev_minor;
    if (is_root) break;
  }
  return path;
}

std::uint64_t mount_id_of(const std::filesystem::path& path) {
  const os::Fd file(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY));
  return hash_of(mount_point_of(path).string() + '\0' + filesystem_id(file.get()));
}

std::uint64_t boot_id_hash() {
  const std::string id = os::boot_id();
  return id.empty() ? 0 : hash_of(id);
}

std::uint64_t device_instance_of(int fd) {
  const std::uint64_t boot = boot_id_hash();
  if (boot == 0) return os::random_id();
  const SysfsDevice device(status_of(fd));
  std::uint64_t sequence = 0;  // Since Linux 5.15, a new number for each disk that appears.
  ioctl(fd, BLKGETDISKSEQ, &sequence);
  const loop_info64 loop = loop_status_of(fd, device).value_or(loop_info64{});
  return hash_of(fmt::format("{} {} {} {} {} {}", boot, device.number, sequence, loop.lo_device,
                             loop.lo_inode, loop.lo_offset));
}

std::uint64_t sectors_changed_on(int fd) {
  // Documentation/block/stat.rst has the fields.
  constexpr std::size_t kWritten = 6;
  constexpr std::size_t kDiscarded = 13;
  const struct statx status = status_of(fd);
  std::istringstream line(first_line_of(
      fmt::format("/sys/dev/block/{}:{}/stat", status.stx_rdev_major, status.stx_rdev_minor)));
  std::array<std::uint64_t, kDiscarded + 1> fields{};
  for (std::uint64_t& field : fields) line >> field;
  return fields[kWritten] + fields[kDiscarded];
}

}  // namespace farblock::volume
