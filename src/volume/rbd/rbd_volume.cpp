// A volume on an RBD image: its requests.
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
  RbdVolume(std::shared_ptr<RbdLink> link, std::string name, LogCallback sink)
      : link_(std::move(link)), failures_(std::move(name), std::move(sink)) {}

  ~RbdVolume() override {
    crew_.reset();
    confirming_crew_.reset();
    link_->close();
  }

  Result<> start() {
    auto crew = Crew::in_batches([this](RequestList requests) { submit(requests); });
    FARBLOCK_TRY(crew);
    crew_ = std::move(*crew);
    auto confirming = Crew::in_batches([this](RequestList reads) { confirm(reads); });
    FARBLOCK_TRY(confirming);
    confirming_crew_ = std::move(*confirming);
    return {};
  }

  [[nodiscard]] const Info& info() const override { return link_->info(); }
  [[nodiscard]] std::uint64_t size_bytes() const override { return link_->size_bytes(); }
  Result<> grow(std::uint64_t size_bytes) override { return link_->grow(size_bytes); }
  [[nodiscard]] Cluster* cluster() override { return link_.get(); }

  void execute(Request& request) override {
    if (request.operation == block::Op::kFlush)
      return request.channel->complete(request, Errc::kOk);
    crew_->add(request);
  }

  void on_done(Request& request, int error) override {
    if (error == 0 && request.operation == block::Op::kRead && !link_->watched() &&
        has_sector_of_zeros(request)) {
      return confirming_crew_->add(request);
    }
    Errc result = Errc::kDisconnected;
    if (error == ESHUTDOWN) {
      link_->lose(kBlocklisted);
    } else if (error == EROFS && !info().shared) {
      link_->lose("its lock was taken");
    } else {
      result = failures_.judge(request.operation == block::Op::kRead ? "read" : "write", error);
    }
    request.channel->post_completion(request, result);
  }

 private:
  void submit(RequestList requests) {
    const std::shared_ptr<RbdImage> image = link_->image();
    while (Request* request = requests.try_pop()) {
      if (!image || (request->operation != block::Op::kRead && !link_->may_write())) {
        request->channel->post_completion(*request, Errc::kDisconnected);
      } else if (!within(request->offset_bytes, request->length_bytes, link_->image_bytes())) {
        on_done(*request, ENODATA);  // librbd would cut it short and call that success.
      } else {
        image->start(*request);
      }
    }
  }

  // The zeros of these reads are the image's own only if it is still there afterwards.
  void confirm(RequestList reads) {
    const Result<> unchanged = link_->look_for_changes();
    const bool lost = !unchanged && unchanged.error().code == Errc::kDisconnected;
    const Errc result = lost ? Errc::kDisconnected : failures_.judge("read", unchanged ? 0 : EIO);
    while (Request* read = reads.try_pop()) read->channel->post_completion(*read, result);
  }

  const std::shared_ptr<RbdLink> link_;
  FailureLog failures_;
  std::unique_ptr<Crew> crew_;
  std::unique_ptr<Crew> confirming_crew_;
};

}  // namespace

Result<std::shared_ptr<Volume>> open_rbd(const Spec& spec, const LogCallback& log) {
  auto link = RbdLink::open(spec, log);
  if (!link) return fail(link.error(), "cannot open {}", name_of(spec.rbd));
  auto volume = std::make_shared<RbdVolume>(std::move(*link), name_of(spec.rbd), log);
  FARBLOCK_TRY(volume->start());
  return volume;
}

}  // namespace farblock::volume
