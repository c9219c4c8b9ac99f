// Tells which storage can do direct I/O on memory that a client may change meanwhile.
#pragma once

#include <string>

namespace farblock::volume {

/// For a file or a device. True only for ext4, XFS and devices, and only if the function below
/// agrees. Others may compute a checksum from the buffer, as btrfs does, or let a killed thread's
/// I/O run on, as NFS does.
bool tolerates_shared_buffers(int fd);

/// For the disk or partition with this folder in sysfs. False if it may read a buffer twice: for a
/// checksum, for parity, or for each side of a mirror. Also false if the kernel does not tell.
bool device_tolerates_shared_buffers(const std::string& folder);

}  // namespace farblock::volume
