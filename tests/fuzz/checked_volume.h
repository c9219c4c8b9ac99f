// A volume on the heap, which holds the target to what it promises a volume.
#pragma once

#include <atomic>

#include "fuzz/targets.h"
#include "os/error.h"
#include "volume/io_channel.h"
#include "volume/segment_cursor.h"

namespace farblock::fuzz {

class CheckedVolume final : public volume::Volume {
 public:
  static constexpr std::uint64_t kBytes = 32768;

  /// Unless it is RAM, whose end AddressSanitizer guards, it has room to grow.
  explicit CheckedVolume(const volume::Info& info, std::uint64_t identity = 1)
      : info_(info), bytes_(info.is_ram ? kBytes : 2 * kBytes) {
    info_.size_bytes = kBytes;
    info_.identity = identity;
  }

  [[nodiscard]] const volume::Info& info() const override { return info_; }
  [[nodiscard]] std::uint64_t size_bytes() const override { return size_bytes_; }
  [[nodiscard]] volume::DirectAccess direct_access() override {
    return {info_.is_ram ? bytes_ : std::span<std::byte>()};
  }

  Result<> grow(std::uint64_t size_bytes) override {
    if (info_.read_only || size_bytes < size_bytes_ || size_bytes > bytes_.size() ||
        size_bytes % info_.block_size_bytes != 0) {
      return fail(Errc::kInvalidArgument, "it cannot have that size");
    }
    size_bytes_ = size_bytes;
    return {};
  }

  void execute(volume::Request& request) override {
    require(within(request.offset_bytes, request.length_bytes, size_bytes_), "I/O is in range");
    const auto range = std::span(bytes_).subspan(request.offset_bytes, request.length_bytes);
    if (request.operation == block::Op::kRead || request.operation == block::Op::kWrite) {
      std::uint64_t total_bytes = 0;
      for (const iovec& segment : request.segments) total_bytes += segment.iov_len;
      require(total_bytes == range.size(), "a request's segments add up");
      volume::SegmentCursor cursor(request.segments);
      request.operation == block::Op::kRead ? cursor.fill_from(range) : cursor.copy_to(range);
    }
    request.channel->complete(request, Errc::kOk);
  }

 private:
  volume::Info info_;
  Buffer bytes_;
  std::atomic<std::uint64_t> size_bytes_{kBytes};
};

}  // namespace farblock::fuzz
