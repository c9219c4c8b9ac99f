// A volume on a file or a block device: sends each request the quickest way that cannot block.
//
// - On tmpfs, reads and writes are made in place; io_uring would pass each to a kernel thread.
// - Elsewhere they go to the worker's io_uring, which serves cached pages at once.
// - The volume's own threads do the rest, and redo what io_uring left unfinished.
// - Syncs run one at a time, each for all the requests that wait. Linux reports a failure to only
//   one of several syncs that overlap, and the others would claim success.
#include <atomic>
#include <climits>

#include "os/error.h"
#include "volume/crew.h"
#include "volume/file.h"
#include "volume/kinds.h"
#include "volume/ring.h"

namespace farblock::volume {
namespace {

constexpr Duration kReportEvery = std::chrono::seconds(1);

bool needs_sync(const Request& request) {
  return request.force_unit_access && request.operation != Operation::kRead;
}

class FileVolume final : public RingVolume {
 public:
  FileVolume(File file, std::string path, LogCallback sink)
      : file_(std::move(file)), path_(std::move(path)), log_(std::move(sink)) {}

  Result<> start() {
    auto syncer = Crew::in_batches([this](RequestList requests) { sync_for(requests); });
    FARBLOCK_TRY(syncer);
    syncer_ = std::move(*syncer);
    auto crew = Crew::in_parallel([this](RequestList requests) { perform(*requests.pop()); });
    FARBLOCK_TRY(crew);
    crew_ = std::move(*crew);
    return {};
  }

  [[nodiscard]] const Info& info() const override { return file_.info(); }
  [[nodiscard]] std::uint64_t failed_syncs() const override { return failed_syncs_; }
  [[nodiscard]] int fd() const override { return file_.fd(); }

  void execute(Request& request) override {
    switch (request.operation) {
      case Operation::kRead:
      case Operation::kWrite: return transfer(request);
      case Operation::kDiscard:
      case Operation::kWriteZeroes: return crew_->add(request);
      case Operation::kFlush:
        if (file_.in_memory() || info().read_only) return request.queue->finish(request, Errc::kOk);
        return syncer_->add(request);
    }
  }

  void on_transferred(Request& request, bool whole) override {
    if (!whole) {
      crew_->add(request);
    } else if (needs_sync(request)) {
      syncer_->add(request);
    } else {
      request.queue->finish(request, Errc::kOk);
    }
  }

 private:
  void transfer(Request& request) {
    if (file_.in_memory()) {
      if (file_.transfer(request) == 0) return request.queue->finish(request, Errc::kOk);
      return crew_->add(request);
    }
    if (file_.always_blocks() || request.segments.size() > IOV_MAX || !file_.is_aligned(request)) {
      return crew_->add(request);
    }
    if (Ring* ring = request.queue->ring()) return ring->transfer(request);
    on_transferred(request, request.operation == Operation::kRead && file_.read_if_cached(request));
  }

  // On a thread of the crew.
  void perform(Request& request) {
    Errc result = Errc::kOk;
    switch (request.operation) {
      case Operation::kRead: result = judge("read", file_.transfer(request)); break;
      case Operation::kWrite: result = judge("write", file_.transfer(request)); break;
      case Operation::kDiscard: result = judge("discard in", file_.discard(request)); break;
      case Operation::kWriteZeroes: result = judge("zero", file_.write_zeroes(request)); break;
      case Operation::kFlush: break;
    }
    if (result == Errc::kOk && needs_sync(request)) return syncer_->add(request);
    request.queue->finish_remotely(request, result);
  }

  // On the syncer's thread.
  void sync_for(RequestList requests) {
    const int error = file_.sync();
    if (error != 0) ++failed_syncs_;
    const Errc result = judge("sync", error);
    while (Request* request = requests.pop()) request->queue->finish_remotely(*request, result);
  }

  // The code for an errno value. A full disk fails every write, so not all are logged.
  Errc judge(const char* action, int error) {
    if (error == 0) return Errc::kOk;
    const Error cause = errno_error(error);
    const TimePoint time = os::now();
    if (time >= next_report_.load()) {
      next_report_ = time + kReportEvery;
      log(log_, LogLevel::kError, "cannot {} {}: {}", action, path_,
          error == ENODATA ? "another process has shortened it" : cause.message);
    }
    return cause.code == Errc::kNoSpace ? Errc::kNoSpace : Errc::kIo;
  }

  const File file_;
  const std::string path_;
  const LogCallback log_;
  std::atomic<std::uint64_t> failed_syncs_{0};
  std::atomic<TimePoint> next_report_{};
  std::unique_ptr<Crew> syncer_;
  std::unique_ptr<Crew> crew_;  // Last: it uses the syncer.
};

}  // namespace

Result<std::shared_ptr<Volume>> open_file(const Spec& spec, const LogCallback& sink) {
  auto file = File::open(spec, sink);
  FARBLOCK_TRY(file);
  if (const auto ring = Ring::create(); !ring && !file->in_memory()) {
    log(sink, LogLevel::kWarning, "io_uring cannot be used here ({}); threads serve {} instead",
        ring.error().message, spec.path);
  }
  auto volume = std::make_shared<FileVolume>(std::move(*file), spec.path, sink);
  FARBLOCK_TRY(volume->start());
  return volume;
}

}  // namespace farblock::volume
