// Opens the disk of a tool.
#pragma once

#include <functional>
#include <string>

#include "farblock/disk.h"
#include "os/error.h"
#include "os/text/lists.h"

namespace farblock::tools {

/// `address` may be several paths to one volume, after commas. Two commas in a row are one comma.
inline Result<Disk> open_disk(const std::string& address, const DiskOptions& options) {
  const std::vector<std::string> paths = split_at_commas(address);
  return paths.size() == 1 ? Disk::open(paths.front(), options) : Disk::open(paths, options);
}

/// Fails if `check` fails. With DiskOptions::force, the check first runs on a read-only session, so
/// that an unsuitable volume is not taken from its writer.
inline Result<Disk> open_disk(const std::string& address, const DiskOptions& options,
                              const std::function<Result<>(Disk&)>& check) {
  if (options.force && options.writable) {
    DiskOptions read_only = options;
    read_only.force = read_only.writable = false;
    auto disk = open_disk(address, read_only);
    FARBLOCK_TRY(disk);
    FARBLOCK_TRY(check(*disk));
  }
  auto disk = open_disk(address, options);
  if (disk) FARBLOCK_TRY(check(*disk));
  return disk;
}

}  // namespace farblock::tools
