// What our NVMe controllers tell hosts that they can take.
#pragma once

#include <cstdint>

namespace farblock::nvme {

/// A subsystem has one namespace: its volume.
inline constexpr std::uint32_t kNamespaceId = 1;
inline constexpr std::uint32_t kMaxQueueEntries = 128;
inline constexpr std::uint32_t kMaxIoQueues = 128;
/// Of a read or a write.
inline constexpr std::uint32_t kMaxTransferBytes = 4 << 20;
/// The data that a capsule may bring along.
inline constexpr std::uint32_t kMaxInCapsuleBytes = 8192;
/// The data that any command but a write may send to the controller.
inline constexpr std::uint32_t kMaxParameterBytes = 8192;

}  // namespace farblock::nvme
