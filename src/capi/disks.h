// What is behind a disk's handle, and the C++ forms of its options.
#pragma once

#include "capi/arguments.h"
#include "farblock/disk.h"

struct farblock_disk {
  farblock::Disk disk;
};

namespace farblock::capi {

/// The arguments with which C++ reaches a target.
struct DiskArguments {
  std::vector<std::string> addresses;
  DiskOptions options;
};

DiskArguments to_disk_arguments(const char* address, const farblock_disk_options* given,
                                const char* name);

[[gnu::always_inline]] inline IoOptions to_io_options(std::uint32_t flags) {
  check_flags(flags, FARBLOCK_IO_FORCE_UNIT_ACCESS | FARBLOCK_IO_UNMAP);
  return {has(flags, FARBLOCK_IO_FORCE_UNIT_ACCESS), has(flags, FARBLOCK_IO_UNMAP)};
}

/// The flags that a DiskInfo and a VolumeInfo share.
template <typename Info>
std::uint32_t volume_flags(const Info& info) {
  return flag_if(info.read_only, FARBLOCK_VOLUME_READ_ONLY) |
         flag_if(info.shared, FARBLOCK_VOLUME_SHARED) |
         flag_if(info.in_ram, FARBLOCK_VOLUME_IN_RAM);
}

}  // namespace farblock::capi
