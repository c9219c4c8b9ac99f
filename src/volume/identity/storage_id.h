// What the kernel can tell of which file, block device or filesystem something is.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include "os/fd.h"

namespace farblock::volume {

/// Says which storage it is, not what it holds: overwriting it changes nothing here.
struct StorageId {
  /// Names its record. It survives a rename, and differs for a snapshot or a replacement.
  std::uint64_t key = 0;
  /// The identity of storage that has no record. Release 0.1.0 gave it to clients, which may still
  /// be running, so its formula cannot change. A snapshot has the same one as its original.
  std::uint64_t default_identity = 0;
  /// Empty, or what may change `key` although the storage is the same, such as "a reboot".
  std::string_view lost_at;
};

StorageId identify(int fd);

/// The file that the loop device `fd` shows whole. Not open for any other device, or if this
/// process cannot see that file.
os::Fd open_whole_backing_file(int fd);

/// The root of the mount that holds `path`, which must exist and have no symbolic link in it.
std::filesystem::path mount_point_of(std::filesystem::path path);
/// The same for all such paths of one filesystem, whenever it is mounted at the same place.
std::uint64_t mount_key_of(const std::filesystem::path& path);

/// Differs after each restart of the host; 0 if it is not known.
std::uint64_t boot_key();
/// The same for as long as the device `fd` has the same disk behind it, in this boot.
std::uint64_t attachment_key_of(int fd);
/// The sectors that were written to or discarded on the device `fd` since then; 0 if not known.
std::uint64_t sectors_changed_on(int fd);

/// Never zero.
std::uint64_t hash_of(std::string_view text);

}  // namespace farblock::volume
