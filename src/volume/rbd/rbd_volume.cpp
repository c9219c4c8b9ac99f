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

class RbdVolume final : public RbdRequester {
 public:
  RbdVolume(std::shared_ptr<RbdConnection> connection, std::string name, LogCallback sink,
            const std::shared_ptr<BlockingExecutor::Pool>& pool)
      : connection_(std::move(connection)),
        failures_(std::move(name), std::move(sink)),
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
  [[nodiscard]] ClusterLock* cluster_lock() override { return connection_.get(); }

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
    Errc result = Errc::kDisconnected;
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
  void submit(RequestList requests) {
    const std::shared_ptr<RbdImage> image = connection_->image();
    while (Request* request = requests.try_pop()) {
      if (!image || (request->operation != block::Op::kRead && !connection_->may_write())) {
        request->channel->post_completion(*request, Errc::kDisconnected);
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
    const Errc result = lost ? Errc::kDisconnected : failures_.report("read", unchanged ? 0 : EIO);
    while (Request* read = reads.try_pop()) read->channel->post_completion(*read, result);
  }

  const std::shared_ptr<RbdConnection> connection_;
  FailureLog failures_;
  BlockingExecutor submitter_;
  BlockingExecutor confirmer_;
};

}  // namespace

Result<std::shared_ptr<Volume>> open_rbd(const Spec& spec, const LogCallback& log) {
  const auto pool = BlockingExecutor::shared_pool();
  FARBLOCK_TRY(pool);
  auto connection = RbdConnection::open(spec, log);
  if (!connection) return fail(connection.error(), "cannot open {}", name_of(spec.rbd));
  return std::make_shared<RbdVolume>(std::move(*connection), name_of(spec.rbd), log, *pool);
}

}  // namespace farblock::volume
