#include "initiator/vhost/device_info.h"

#include <algorithm>
#include <bit>

#include "initiator/vhost/shared_ring.h"
#include "os/error.h"
#include "os/text/units.h"

namespace farblock::initiator::vhost {

namespace blk = virtio::blk;

constexpr std::uint32_t kMaxRequestBytes = 4 * kMiB;

Result<DiskInfo> describe_device(const virtio::FrontEnd& front_end, const blk::Config& config) {
  const auto has = [&](std::uint64_t feature) { return (front_end.features() & feature) != 0; };
  // Servers offer these features with a limit of zero to mean none.
  const auto limited = [&](std::uint32_t ours, std::uint64_t feature, std::uint32_t theirs) {
    return has(feature) && theirs != 0 ? std::min(ours, theirs) : ours;
  };
  const std::uint32_t block_size_bytes =
      has(blk::kFeatureBlockSize) ? config.block_size_bytes.get() : blk::kSectorBytes;
  const std::uint32_t request_bytes =
      limited(kMaxRequestBytes, blk::kFeatureSizeMax, config.max_segment_bytes);
  if (!std::has_single_bit(block_size_bytes) || block_size_bytes < blk::kSectorBytes ||
      block_size_bytes > request_bytes) {
    return fail(Errc::kUnsupported, "the server's block size of {} cannot be used",
                block_size_bytes);
  }
  return DiskInfo{
      .block_size_bytes = block_size_bytes,
      .read_only = has(blk::kFeatureReadOnly),
      .max_request_bytes = static_cast<std::uint32_t>(round_down(request_bytes, block_size_bytes)),
      .max_segments = limited(RequestFrame::kMaxSegments, blk::kFeatureSegMax, config.max_segments),
      .max_queues = has(blk::kFeatureQueues)
                        ? limited(front_end.ring_count(), blk::kFeatureQueues, config.queues)
                        : 1,
      .max_depth = kMaxDepth,
      .transport = "vhost"};
}

}  // namespace farblock::initiator::vhost
