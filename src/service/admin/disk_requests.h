// Both ends of the admin requests by which `farblock resize` grows a bridge's local disk.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <stop_token>
#include <string>
#include <string_view>

#include "service/admin/admin_sockets.h"
#include "service/json.h"
#include "service/status.h"

namespace farblock::service {

/// Grows the volume of the local disk at `socket`, and returns its size. It blocks, but no longer
/// than a moment after `stop` is set. Thread: any.
using ResizeDisk = std::function<Result<std::uint64_t>(
    const std::string& socket, std::uint64_t size_bytes, const std::stop_token& stop)>;

/// Returns nothing if `request` is not about a disk. `status` must be a bridge's.
std::optional<Json> answer_disk_request(std::string_view request, const StatusSource& status,
                                        const ResizeDisk& resize, const std::stop_token& stop);

struct LocalDisk {
  AdminSocket bridge;
  std::string socket_id;
  std::uint64_t size_bytes = 0;
};

/// Asks each of the user's bridges for the disk at `socket`, which may be any path to it.
/// Errors: kNotFound; kUnsupported, with the address to use, if a target serves the disk.
Result<LocalDisk> find_local_disk(const std::string& socket, Duration timeout);

/// Returns the new size.
Result<std::uint64_t> resize_local_disk(const LocalDisk& disk, std::uint64_t size_bytes);

}  // namespace farblock::service
