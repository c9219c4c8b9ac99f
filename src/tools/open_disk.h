// Opening a disk only if it suits the job.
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

/// Fails with the error of `suits`. A volume that does not suit is not taken from its writer, even
/// with DiskOptions::force.
inline Result<Disk> open_disk(const std::string& address, const DiskOptions& options,
                              const std::function<Result<>(const DiskInfo&)>& suits) {
  if (options.force && options.writable) {
    DiskOptions looking = options;
    looking.force = looking.writable = false;
    const auto disk = open_disk(address, looking);
    FARBLOCK_TRY(disk);
    FARBLOCK_TRY(suits(disk->info()));
  }
  auto disk = open_disk(address, options);
  if (disk) FARBLOCK_TRY(suits(disk->info()));
  return disk;
}

}  // namespace farblock::tools
