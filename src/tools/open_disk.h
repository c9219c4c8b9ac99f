// Opening a disk only if it suits the job.
#pragma once

#include <functional>
#include <string>

#include "farblock/disk.h"
#include "os/error.h"

namespace farblock::tools {

/// Fails with the error of `suits`. A volume that does not suit is not taken from its writer, even
/// with DiskOptions::force.
inline Result<Disk> open_disk(const std::string& address, const DiskOptions& options,
                              const std::function<Result<>(const DiskInfo&)>& suits) {
  if (options.force && options.writable) {
    DiskOptions looking = options;
    looking.force = looking.writable = false;
    const auto disk = Disk::open(address, looking);
    FARBLOCK_TRY(disk);
    FARBLOCK_TRY(suits(disk->info()));
  }
  auto disk = Disk::open(address, options);
  if (disk) FARBLOCK_TRY(suits(disk->info()));
  return disk;
}

}  // namespace farblock::tools
