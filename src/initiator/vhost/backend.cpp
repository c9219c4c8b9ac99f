// A Disk on a vhost-user-blk server.
#include <algorithm>
#include <bit>

#include "initiator/backend.h"
#include "initiator/vhost/queue.h"
#include "os/error.h"
#include "os/memory/mapping_check.h"
#include "os/text/units.h"

namespace farblock::initiator {
namespace {

namespace blk = virtio::blk;

constexpr std::uint32_t kMaxRequestBytes = 4 * kMiB;

Result<DiskInfo> describe_device(const VhostLink& link) {
  const blk::Config& config = link.config();
  // Servers offer these features with a limit of zero to mean none.
  const auto limited = [&](std::uint32_t ours, std::uint64_t feature, std::uint32_t theirs) {
    return link.has(feature) && theirs != 0 ? std::min(ours, theirs) : ours;
  };
  const std::uint32_t block_size_bytes =
      link.has(blk::kFeatureBlockSize) ? config.block_size_bytes.get() : blk::kSectorBytes;
  const std::uint32_t request_bytes =
      limited(kMaxRequestBytes, blk::kFeatureSizeMax, config.max_segment_bytes);
  if (!std::has_single_bit(block_size_bytes) || block_size_bytes < blk::kSectorBytes ||
      block_size_bytes > request_bytes) {
    return fail(Errc::kUnsupported, "the server's block size of {} cannot be used",
                block_size_bytes);
  }
  return DiskInfo{
      .block_size_bytes = block_size_bytes,
      .read_only = link.has(blk::kFeatureReadOnly),
      .max_request_bytes = static_cast<std::uint32_t>(round_down(request_bytes, block_size_bytes)),
      .max_segments = limited(VhostFrame::kMaxSegments, blk::kFeatureSegMax, config.max_segments),
      .max_queues = link.has(blk::kFeatureQueues)
                        ? limited(link.ring_count(), blk::kFeatureQueues, config.queues)
                        : 1,
      .max_depth = VhostLink::kMaxDepth,
      .transport = "vhost"};
}

class VhostBackend final : public Backend, public std::enable_shared_from_this<VhostBackend> {
 public:
  VhostBackend(std::shared_ptr<VhostLink> link, DiskInfo info)
      : link_(std::move(link)), info_(std::move(info)) {}

  [[nodiscard]] DiskInfo info() const override {
    link_->refresh_size();
    DiskInfo now = info_;
    now.size_bytes = link_->size_bytes();
    return now;
  }

  Result<std::unique_ptr<QueueBackend>> open_queue(std::uint32_t depth) override {
    auto queue = VhostQueue::open(link(), depth, info_.block_size_bytes);
    FARBLOCK_TRY(queue);
    return std::move(*queue);
  }

  Result<std::shared_ptr<Memory>> allocate(std::size_t size_bytes) override {
    return VhostMemory::allocate(link(), size_bytes);
  }

  Result<std::shared_ptr<Memory>> register_memory(std::span<std::byte> memory, int fd,
                                                  std::uint64_t fd_offset_bytes) override {
    if (fd < 0) {
      return fail(Errc::kUnsupported,
                  "a vhost: server reaches only shared memory; give its file, or use allocate()");
    }
    // The server maps the file, so it would read and write other bytes than the caller's.
    const Result<> checked = os::check_maps_file(memory, fd, fd_offset_bytes);
    if (!checked && checked.error().code != Errc::kUnsupported) {
      return fail(checked.error(), "cannot share memory with a vhost: server");
    }
    return VhostMemory::borrow(link(), memory, fd, fd_offset_bytes);
  }

  [[nodiscard]] std::string explain(Errc status) const override { return link_->explain(status); }

  [[nodiscard]] std::optional<Error> failure() const override {
    const Errc code = link_->failure();
    if (code == Errc::kOk) return std::nullopt;
    return Error{code, link_->explain(code)};
  }

 private:
  /// The link, through a pointer that keeps this backend alive.
  std::shared_ptr<VhostLink> link() { return {shared_from_this(), link_.get()}; }

  std::shared_ptr<VhostLink> link_;
  DiskInfo info_;
};

Result<std::shared_ptr<Backend>> open_backend(const std::string& path, const DiskOptions& options) {
  const auto link = VhostLink::open(path, options);
  FARBLOCK_TRY(link);
  auto info = describe_device(**link);
  FARBLOCK_TRY(info);
  if (options.writable && info->read_only) return fail(Errc::kReadOnly, "the disk is read-only");
  const auto queue = VhostQueue::open(*link, 1, info->block_size_bytes);
  FARBLOCK_TRY(queue);
  const auto serial = (*queue)->read_serial();
  FARBLOCK_TRY(serial);
  info->in_ram = serial->starts_with(blk::kRamSerialPrefix);
  return std::make_shared<VhostBackend>(*link, std::move(*info));
}

}  // namespace

Result<std::shared_ptr<Backend>> open_vhost(const std::string& path, const DiskOptions& options) {
  auto backend = open_backend(path, options);
  if (!backend) return fail(backend.error(), "cannot open vhost:{}", path);
  return backend;
}

}  // namespace farblock::initiator
