// The I/O path of a volume on an RBD image.
//
// librbd's asynchronous calls take locks and wait in its throttles, so no worker makes them. With
// no cache, a write is on the OSDs' disks when it finishes: a flush or FUA has nothing left to do.
#include <algorithm>

#include "os/bytes.h"
#include "os/error.h"
#include "volume/blocking_executor.h"
#include "volume/failure_log.h"
#include "volume/io_channel.h"
#include "volume/kinds.h"
#include "volume/rbd/connection.h"

namespace farblock::volume {
namespace {

// Also true if only a segment's part of a sector is all zeros.
bool has_sector_of_zeros(const Request& request) {
  constexpr std::size_t kSectorBytes = 512;
  std::size_t seen_bytes = 0;
  for (const iovec& segment : request.segments) {
    Bytes rest(static_cast<const std::byte*>(segment.iov_base), segment.iov_len);
    while (!rest.empty()) {
      const Bytes part =
          rest.first(std::min(rest.size(), kSectorBytes - seen_bytes % kSectorBytes));
      if (std::ranges::all_of(part, [](std::byte each) { return each == std::byte{0}; }))
        return true;
      seen_bytes += part.size();
      rest = rest.subspan(part.size());
    }
  }
  return false;
}

Result<std::shared_ptr<Volume>> open_rbd_volume(const Spec& spec, const LogCallback& log,
                                                std::unique_ptr<RbdSnapshot> temporary);

class RbdVolume final : public RbdRequester {
 public:
  RbdVolume(std::shared_ptr<RbdConnection> connection, std::string name, LogCallback sink,
            const std::shared_ptr<BlockingExecutor::Pool>& pool,
            std::unique_ptr<RbdSnapshot> temporary)
      : temporary_(std::move(temporary)),
        connection_(std::move(connection)),
        name_(std::move(name)),
        log_(std::move(sink)),
        failures_(name_, log_),
        submitter_(pool, BlockingExecutor::kBatched, [this](RequestList all) { submit(all); }),
        confirmer_(pool, BlockingExecutor::kBatched, [this](RequestList all) { confirm(all); }) {}

  ~RbdVolume() override {
    submitter_.wait_until_idle();
    confirmer_.wait_until_idle();
    connection_->close();
  }

  [[nodiscard]] const Info& info() const override { return connection_->info(); }
  [[nodiscard]] std::uint64_t size_bytes() const override { return connection_->size_bytes(); }
  Result<> grow(std::uint64_t size_bytes) override { return connection_->grow(size_bytes); }
  [[nodiscard]] ClusterLock* cluster_lock() override {
    return temporary_ ? nullptr : connection_.get();
  }
  [[nodiscard]] std::string storage_name() const override { return name_; }

  Result<block::ExtentMap> extents(block::Extent range, std::size_t max_extents) override {
    const std::shared_ptr<RbdImage> image = connection_->image();
    if (!image) return fail(Errc::kIo, "{} is not open at present", name_);
    auto map = image->extents(range, info().block_size_bytes, max_extents);
    if (map) return map;
    return fail(Errc::kIo, "cannot find the data in {}: {}", name_, map.error().message);
  }

  [[nodiscard]] std::optional<std::uint64_t> used_bytes() override {
    return measure(&RbdImage::used_bytes);
  }
  [[nodiscard]] std::optional<std::uint64_t> free_bytes() override {
    return measure(&RbdImage::free_bytes);
  }

  Result<std::shared_ptr<Volume>> open_temporary_snapshot() override {
    Spec spec = connection_->spec();
    if (!spec.rbd.snapshot.empty()) return nullptr;
    auto snapshot = connection_->snapshots().take(Duration::zero());
    if (!snapshot) {
      return fail(Errc::kUnsupported, "cannot take a snapshot of {}: {}", name_,
                  snapshot.error().message);
    }
    spec.rbd.snapshot = (*snapshot)->name();
    spec.shared = false;
    return open_rbd_volume(spec, log_, std::move(*snapshot));
  }

  void execute(Request& request) override {
    if (request.operation == block::Op::kFlush)
      return request.channel->complete(request, Errc::kOk);
    submitter_.add(request);
  }

  void on_done(Request& request, int error) override {
    if (error == 0 && request.operation == block::Op::kRead && !connection_->watched() &&
        has_sector_of_zeros(request)) {
      return confirmer_.post(request);
    }
    Errc result = result_if_lost();
    if (error == ESHUTDOWN) {
      connection_->lose(kBlocklisted);
    } else if (error == EROFS && !info().shared) {
      connection_->lose("its lock was taken");
    } else {
      result = failures_.report(request.operation == block::Op::kRead ? "read" : "write", error);
    }
    request.channel->post_completion(request, result);
  }

 private:
  // Nobody reopens a temporary snapshot.
  [[nodiscard]] Errc result_if_lost() const { return temporary_ ? Errc::kIo : Errc::kDisconnected; }

  std::optional<std::uint64_t> measure(Result<std::uint64_t> (RbdImage::*method)()) {
    const std::shared_ptr<RbdImage> image = connection_->image();
    if (!image) return std::nullopt;
    const auto bytes = (*image.*method)();
    return bytes ? std::optional(*bytes) : std::nullopt;
  }

  void submit(RequestList requests) {
    const std::shared_ptr<RbdImage> image = connection_->image();
    while (Request* request = requests.try_pop()) {
      if (!image || (request->operation != block::Op::kRead && !connection_->may_write())) {
        request->channel->post_completion(*request, result_if_lost());
      } else if (!within(request->offset_bytes, request->length_bytes,
                         connection_->image_bytes())) {
        on_done(*request, ENODATA);  // librbd would cut it short and call that success.
      } else {
        image->start(*request);
      }
    }
  }

  // A removed image reads as zeros, so these reads are valid only if the image still exists.
  void confirm(RequestList reads) {
    const Result<> unchanged = connection_->check_for_changes();
    const bool lost = !unchanged && unchanged.error().code == Errc::kDisconnected;
    const Errc result = lost ? result_if_lost() : failures_.report("read", unchanged ? 0 : EIO);
    while (Request* read = reads.try_pop()) read->channel->post_completion(*read, result);
  }

  const std::unique_ptr<RbdSnapshot> temporary_;  // What it shows, if that ends with it.
  const std::shared_ptr<RbdConnection> connection_;
  const std::string name_;
  const LogCallback log_;
  FailureLog failures_;
  BlockingExecutor submitter_;
  BlockingExecutor confirmer_;
};

Result<std::shared_ptr<Volume>> open_rbd_volume(const Spec& spec, const LogCallback& log,
                                                std::unique_ptr<RbdSnapshot> temporary) {
  const auto pool = BlockingExecutor::shared_pool();
  FARBLOCK_TRY(pool);
  auto connection = RbdConnection::open(spec, log);
  if (!connection) return fail(connection.error(), "cannot open {}", name_of(spec.rbd));
  return std::make_shared<RbdVolume>(std::move(*connection), name_of(spec.rbd), log, *pool,
                                     std::move(temporary));
}

}  // namespace

Result<std::shared_ptr<Volume>> open_rbd(const Spec& spec, const LogCallback& log) {
  return open_rbd_volume(spec, log, nullptr);
}

}  // namespace farblock::volume
