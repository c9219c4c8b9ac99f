// Identifies files, block devices and filesystems by what the kernel reports.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>

#include "os/fd.h"

namespace farblock::volume {

/// Identifies the storage, not its content, so writing to the storage does not change it.
struct StorageId {
  /// Names its record. It survives a rename, and differs for a snapshot or a replacement.
  std::uint64_t record_id = 0;
  /// The identity of storage that has no record. Release 0.1.0 gave it to clients, which may still
  /// be running, so its formula cannot change. A snapshot has the same one as its original.
  std::uint64_t default_identity = 0;
  /// Empty, or the event that may change `record_id` of the same storage, such as "a reboot".
  std::string_view lost_at;
  /// `default_identity` may be made only of small numbers, which other machines have too.
  bool default_is_common = false;
};

StorageId identify(int fd);

/// Opens the backing file, if `fd` is a loop device over a whole file that this process can see.
/// Otherwise the result is not open.
os::Fd open_whole_backing_file(int fd);

/// The root of the mount that holds `path`, which must exist and have no symbolic link in it.
std::filesystem::path mount_point_of(std::filesystem::path path);
/// Identifies the filesystem that holds such a path, together with its mount point.
std::uint64_t mount_id_of(const std::filesystem::path& path);

/// Differs after each restart of the host; 0 if it is not known.
std::uint64_t boot_id_hash();
/// Stays the same while the device `fd` has the same disk behind it, in this boot.
std::uint64_t device_instance_of(int fd);
/// The sectors that were written to or discarded on the device `fd` since it appeared, or 0.
std::uint64_t sectors_changed_on(int fd);

/// Never zero.
std::uint64_t hash_of(std::string_view text);

}  // namespace farblock::volume
