// A volume on a file or a block device: each request takes the fastest path that cannot block.
//
// - On tmpfs, reads and writes are made in place; io_uring would pass each to a kernel thread.
// - Writes to a file's page cache go to one thread. io_uring would do the same, but picks the
//   thread by a hash of the file, so a file that hangs could hold up another. The thread
//   merges writes that follow one another in the file.
// - Other transfers go to the worker's io_uring, which serves cached pages at once.
// - The pool's threads do the rest, and redo what io_uring left unfinished.
// - Syncs run one at a time, each for all the requests that wait. Linux reports a failure to only
//   one of several syncs that overlap, and the others would claim success.
// - Writes and syncs tell the file's watch, which notices what other processes do to the file.
#include <unistd.h>

#include <atomic>
#include <climits>
#include <mutex>

#include "os/error.h"
#include "os/text/units.h"
#include "volume/blocking_executor.h"
#include "volume/failure_log.h"
#include "volume/file/adjacent_writes.h"
#include "volume/file/file.h"
#include "volume/file/file_extents.h"
#include "volume/file/file_watch.h"
#include "volume/file/mapped_file.h"
#include "volume/file/uring.h"
#include "volume/kinds.h"

namespace farblock::volume {
namespace {

// A larger write takes longer than a wake-up, so it should start while the worker gets the next.
constexpr std::uint64_t kMaxBatchedBytes = 32 * kKiB;

bool needs_sync(const Request& request) {
  return request.force_unit_access && request.operation != block::Op::kRead;
}

class FileVolume final : public UringVolume {
 public:
  FileVolume(File file, std::string path, ResolvedIdentity resolved, LogCallback sink,
             const std::shared_ptr<BlockingExecutor::Pool>& pool)
      : file_(std::move(file)),
        mapped_(file_.in_memory() ? MappedFile::create(file_.fd(), size_bytes_) : nullptr),
        watch_(file_, mapped_.get(), path, std::move(resolved), sink),
        path_(path),
        failures_(std::move(path), std::move(sink)),
        syncer_(pool, BlockingExecutor::kBatched, [this](RequestList all) { sync_for(all); }),
        parallel_(pool, BlockingExecutor::kParallel,
                  [this](RequestList one) { perform(one.pop()); }),
        writer_(
            pool, BlockingExecutor::kBatched, [this](RequestList all) { write_all(all); },
            BlockingExecutor::Idle::kPolls) {}

  Result<> start() { return watch_.start(); }

  [[nodiscard]] const Info& info() const override { return file_.info(); }
  [[nodiscard]] std::uint64_t failed_syncs() const override { return failed_syncs_; }
  [[nodiscard]] int fd() const override { return file_.fd(); }
  [[nodiscard]] std::uint64_t size_bytes() const override { return size_bytes_; }

  [[nodiscard]] DirectAccess direct_access() override { return {.mapped_file = mapped_.get()}; }

  [[nodiscard]] std::string storage_name() const override { return path_; }
  [[nodiscard]] int regular_file() const override { return file_.is_device() ? -1 : file_.fd(); }

  void set_in_use(bool in_use) override { watch_.set_in_use(in_use); }
  [[nodiscard]] std::optional<Damage> damage() const override { return watch_.damage(); }
  [[nodiscard]] std::uint64_t outside_changes() const override { return watch_.outside_changes(); }

  Result<block::ExtentMap> extents(block::Extent range, std::size_t max_extents) override {
    auto map = extents_.find(range, max_extents, watch_.length_bytes());
    if (watch_.admits_reads()) return map;
    return fail(Errc::kIo, "another process has changed its file");
  }
  [[nodiscard]] std::optional<std::uint64_t> used_bytes() override { return extents_.used_bytes(); }
  [[nodiscard]] std::optional<std::uint64_t> free_bytes() override { return extents_.free_bytes(); }

  void watch_syncs(const std::function<void(std::uint64_t)>& on_failure) override {
    const std::lock_guard lock(sync_mutex_);
    on_failed_sync_ = on_failure;
  }

  Result<> grow(std::uint64_t wanted_bytes) override {
    const std::lock_guard lock(growth_mutex_);
    FARBLOCK_TRY(check_growth(info(), size_bytes_, wanted_bytes));
    FARBLOCK_TRY(lengthen(wanted_bytes));
    if (const Errc synced = sync(); synced != Errc::kOk) {
      return fail(synced, "cannot sync its new size: {}", describe(synced));
    }
    size_bytes_ = wanted_bytes;
    return {};
  }

  void execute(Request& request) override {
    switch (request.operation) {
      case block::Op::kRead:
        if (!watch_.admits_reads()) return request.channel->complete(request, Errc::kIo);
        return needs_thread(request) ? parallel_.add(request) : transfer(request);
      case block::Op::kWrite: return write(request);
      case block::Op::kDiscard:
      case block::Op::kWriteZeroes: return parallel_.add(request);
      case block::Op::kFlush:
        if (info().read_only || (file_.in_memory() && watch_.confirm_quickly())) {
          return request.channel->complete(request, Errc::kOk);
        }
        return syncer_.add(request);
    }
  }

  void on_transferred(Request& request, bool whole) override {
    if (request.operation == block::Op::kWrite) watch_.end_write();
    if (!whole) return parallel_.add(request);
    if (needs_sync(request) && !(file_.in_memory() && watch_.confirm_quickly())) {
      syncer_.add(request);
    } else {
      request.channel->complete(request, Errc::kOk);
    }
  }

 private:
  [[nodiscard]] bool needs_thread(const Request& request) const {
    return !file_.in_memory() && (file_.always_blocks() || request.segments.size() > IOV_MAX ||
                                  !file_.is_aligned(request));
  }

  void write(Request& request) {
    if (needs_thread(request)) return parallel_.add(request);
    if (file_.serialises_writes() && !file_.in_memory()) {
      const bool is_small = request.length_bytes <= kMaxBatchedBytes;
      return is_small ? writer_.add_to_batch(request) : writer_.add(request);
    }
    if (watch_.try_begin_write(request)) return transfer(request);
    (file_.serialises_writes() ? writer_ : parallel_).add(request);
  }

  void transfer(Request& request) {
    if (file_.in_memory()) return on_transferred(request, file_.transfer(request) == 0);
    const bool reads = request.operation == block::Op::kRead;
    Uring* const ring = request.channel->uring();
    if (ring == nullptr) return on_transferred(request, reads && file_.read_if_cached(request));
    if (reads && !info().io_outlives_process) return ring->read_buffered(request);
    ring->transfer(request);
  }

  Result<> lengthen(std::uint64_t wanted_bytes) {
    const Request growth{.operation = block::Op::kWriteZeroes, .length_bytes = wanted_bytes};
    if (!watch_.begin_blocking_write(growth)) {
      return fail(Errc::kIo, "{}", damage().value_or(Damage{"cannot examine its file"}).cause);
    }
    Result<> outcome = file_.lengthen(watch_.length_bytes(), wanted_bytes);
    if (outcome) watch_.note_growth(wanted_bytes);
    watch_.end_blocking_write();
    return outcome;
  }

  // Runs on the thread of `writer_`.
  void write_all(RequestList writes) {
    while (!writes.empty()) {
      const AdjacentWrites adjacent(writes);
      // If the merged write fails, each part is made alone, to get a result of its own.
      const bool written = adjacent.parts().size() > 1 && write_merged(adjacent);
      for (Request* part : adjacent.parts()) written ? finish(*part, Errc::kOk) : perform(*part);
    }
  }

  bool write_merged(const AdjacentWrites& adjacent) {
    const auto parts = adjacent.parts();
    std::size_t begun = 0;
    while (begun < parts.size() && watch_.begin_blocking_write(*parts[begun])) ++begun;
    const bool written = begun == parts.size() && file_.transfer(adjacent.merged()) == 0;
    for (; begun > 0; --begun) watch_.end_blocking_write();
    return written;
  }

  // These run on a thread of `parallel_` or `writer_`.
  void perform(Request& request) { finish(request, execute_watched(request)); }

  void finish(Request& request, Errc result) {
    if (result == Errc::kOk && needs_sync(request)) return syncer_.post(request);
    request.channel->post_completion(request, result);
  }

  Errc execute_watched(const Request& request) {
    if (request.operation == block::Op::kRead) return execute_blocking(request);
    if (!watch_.begin_blocking_write(request)) return Errc::kIo;
    const Errc result = execute_blocking(request);
    watch_.end_blocking_write();
    return result;
  }

  Errc execute_blocking(const Request& request) {
    const block::Op op = request.operation;
    const bool unmaps = mapped_ && !moves_data(op);
    if (unmaps) mapped_->forget(request.offset_bytes, request.length_bytes);
    const Errc result =
        op == block::Op::kDiscard       ? failures_.report("discard in", file_.discard(request))
        : op == block::Op::kWriteZeroes ? failures_.report("zero", file_.write_zeroes(request))
                                        : failures_.report(name_of(op), file_.transfer(request));
    if (unmaps) mapped_->forget(request.offset_bytes, request.length_bytes);
    if (!moves_data(op)) extents_.note_new_holes();
    return result;
  }

  // Runs on the thread of `syncer_`.
  void sync_for(RequestList requests) {
    const Errc result = sync();
    while (Request* request = requests.try_pop())
      request->channel->post_completion(*request, result);
  }

  Errc sync() {
    const std::lock_guard lock(sync_mutex_);
    const FileWatch::WriteState write_state = watch_.write_state();
    const int error = file_.sync();
    if (error == 0 && watch_.confirm_sync(write_state)) return Errc::kOk;
    const std::uint64_t count = ++failed_syncs_;
    if (on_failed_sync_) on_failed_sync_(count);
    return error == 0 ? Errc::kIo : failures_.report("sync", error);
  }

  const File file_;
  std::atomic<std::uint64_t> size_bytes_{file_.info().size_bytes};
  std::atomic<std::uint64_t> failed_syncs_{0};
  const std::unique_ptr<MappedFile> mapped_;
  FileWatch watch_;
  FileExtents extents_{file_, mapped_.get()};
  const std::string path_;
  FailureLog failures_;
  std::mutex growth_mutex_;
  std::mutex sync_mutex_;
  std::function<void(std::uint64_t)> on_failed_sync_;
  BlockingExecutor syncer_;
  // These two use `syncer_`, so they are destroyed before it.
  BlockingExecutor parallel_;
  BlockingExecutor writer_;
};

void warn_of_size(const File& file, const Spec& spec, const LogCallback& sink) {
  const std::uint64_t length_bytes = file.length_bytes();
  if (spec.size_bytes && *spec.size_bytes != length_bytes) {
    log(sink, LogLevel::kWarning, "{} exists and keeps its {} bytes; size={} is not applied{}",
        spec.path, length_bytes, *spec.size_bytes,
        *spec.size_bytes > length_bytes ? "; grow it with `farblock resize`" : "");
  }
  const std::uint64_t usable = file.info().size_bytes;
  if (usable == length_bytes) return;
  log(sink, LogLevel::kWarning, "{} holds {} bytes, which is not whole blocks of {}: {}", spec.path,
      length_bytes, spec.block_size_bytes,
      file.is_device()
          ? fmt::format("only the first {} bytes are served; a smaller block-size serves all",
                        usable)
          : fmt::format("it is served as {} bytes, with zeros at the end", usable));
}

}  // namespace

Result<std::shared_ptr<Volume>> open_file(const Spec& spec, const LogCallback& sink,
                                          const StateLocation& location) {
  if (spec.size_bytes && !spec.read_only) {
    Result<> allowed;
    if (access(spec.path.c_str(), F_OK) != 0) allowed = check_creation(spec, location);
    if (allowed) allowed = check_blank_id(spec, location);
    if (!allowed) return fail(allowed.error(), "cannot serve {}", spec.path);
  }
  auto file = File::open(spec);
  FARBLOCK_TRY(file);
  if (file->is_new()) {
    const bool again = was_served(spec, location);
    log(sink, again ? LogLevel::kWarning : LogLevel::kInfo, "created {}, a blank disk of {}{}",
        spec.path, format_size(file->length_bytes()),
        again ? ", in place of one that was served before" : "");
  }
  auto resolved = resolve_identity(*file, spec, location, sink);
  if (!resolved) return fail(resolved.error(), "cannot serve {}", spec.path);
  file->set_identity(resolved->record.identity);
  warn_of_size(*file, spec, sink);
  if (const auto ring = Uring::create(); !ring && !file->in_memory()) {
    log(sink, LogLevel::kWarning, "io_uring cannot be used here ({}); threads serve {} instead",
        ring.error().message, spec.path);
  }
  const auto pool = BlockingExecutor::shared_pool();
  FARBLOCK_TRY(pool);
  auto volume =
      std::make_shared<FileVolume>(std::move(*file), spec.path, std::move(*resolved), sink, *pool);
  FARBLOCK_TRY(volume->start());
  return volume;
}

}  // namespace farblock::volume
