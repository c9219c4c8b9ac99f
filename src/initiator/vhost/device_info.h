// What a vhost-user-blk server's features and configuration mean for a Disk.
#pragma once

#include <cstdint>

#include "farblock/disk.h"
#include "virtio/blk/blk.h"
#include "virtio/vhost_user/front_end.h"

namespace farblock::initiator::vhost {

inline constexpr std::uint32_t kMaxDepth = 1024;

/// Leaves out the size, and whether the disk is in RAM. Errors: kUnsupported.
Result<DiskInfo> describe_device(const virtio::FrontEnd& front_end,
                                 const virtio::blk::Config& config);

}  // namespace farblock::initiator::vhost
