#include "export/snapshot/reflink_copy.h"

#include "export/snapshot/pacer.h"
#include "export/snapshot/reflinks.h"
#include "export/snapshot/saving_guard.h"
#include "export/snapshot/source.h"
#include "export/snapshot/write_throttle.h"
#include "os/error.h"
#include "os/thread/thread.h"

namespace farblock::exports::snapshots {
namespace {

// Each reflink has a fixed cost, and splits the rest of the work. So a change has the whole step
// around it saved, or where that has too many extents, a unit of this size.
constexpr std::uint64_t kMinReflinkBytes = 64 * kKiB;
constexpr Duration kMinSweepTime = std::chrono::milliseconds(1);

// One thread makes all the reflinks: in turn those that changes wait for, and the next in order.
class ReflinkSaver final : public SavingGuard {
 public:
  ReflinkSaver(ExportedVolume& source, std::uint64_t size_bytes, CopyFile& file,
               const Reflinker& reflinker, WriteThrottle& throttle, CopyProgress& progress)
      : SavingGuard(
            source, size_bytes,
            UnitSet::unit_for(size_bytes, std::max(kMinReflinkBytes, reflinker.block_bytes())),
            file),
        reflinker_(reflinker),
        throttle_(throttle),
        progress_(progress) {}

  [[nodiscard]] std::uint64_t unit_bytes() const override { return kStepBytes; }

  // The changes from before the moment have ended, so all of the volume may be read.
  void begin_sweep() {
    const std::lock_guard lock(mutex_);
    sweeps_ = true;
    demanded_.notify_all();
  }

  void run() {
    if (const Result<> saved = save_all(); !saved) abandon(saved.error());
    static_cast<void>(conclude());
  }

 private:
  Result<> save_all() {
    std::unique_lock lock(mutex_);
    for (Range rest{0, size_bytes_}; !rest.empty();) {
      const std::vector<Demand> waiting = demands();
      const bool sweeps = sweeps_;
      if (ended()) break;
      if (waiting.empty() && !sweeps) {
        demanded_.wait(lock);
        continue;
      }
      lock.unlock();
      FARBLOCK_TRY(file_.check_room(0));
      const TimePoint began = os::now();
      for (const Demand& demand : waiting) FARBLOCK_TRY(serve(demand.rest));
      if (sweeps) FARBLOCK_TRY(sweep(rest, std::max((os::now() - began) / 4, kMinSweepTime)));
      lock.lock();
    }
    return {};
  }

  Result<> serve(Range demand) {
    demand = first_unsaved(demand);
    if (demand.empty()) return {};
    const Range around{round_down(demand.begin, kStepBytes),
                       std::min(round_up(demand.end, kStepBytes), size_bytes_)};
    const Range run = first_unsaved(around);
    const bool takes_run = run.end >= demand.end && reflinker_.first_piece(run, unit_bytes_) == run;
    FARBLOCK_TRY(save(takes_run ? run : reflinker_.first_piece(demand, unit_bytes_), true));
    return {};
  }

  Result<> sweep(Range& rest, Duration time) {
    const TimePoint until = os::now() + time;
    do {
      const Range run = first_unsaved(rest);
      rest.begin = run.begin;
      if (!run.empty()) FARBLOCK_TRY(save(reflinker_.first_piece(run, unit_bytes_), false));
    } while (!rest.empty() && os::now() < until);
    progress_.done_bytes = rest.begin;
    return {};
  }

  Result<> save(Range piece, bool is_awaited) {
    FARBLOCK_TRY(outcome());
    const std::uint64_t shared_end = reflinker_.end_bytes(unit_bytes_);
    if (piece.begin < shared_end) {
      piece.end = std::min(piece.end, shared_end);
      FARBLOCK_TRY(reflinker_.reflink(piece));
      throttle_.renew();
    } else {
      piece = piece.first(unit_bytes_);
      FARBLOCK_TRY(save_last_unit(piece));
    }
    std::unique_lock lock(mutex_);
    saved_.insert(piece);
    lock.unlock();
    if (is_awaited) source_.write_gate.wake();
    pacer_.pause_if_due();
    return {};
  }

  // A reflink takes only whole blocks of the filesystem.
  Result<> save_last_unit(Range unit) {
    const Range shared = unit.within({0, reflinker_.end_bytes(block_bytes())});
    if (!shared.empty()) FARBLOCK_TRY(reflinker_.reflink(shared));
    const Range rest{unit.begin + shared.size(), unit.end};
    if (rest.empty()) return {};
    auto reader = SourceReader::create(*source_.volume);
    FARBLOCK_TRY(reader);
    const auto data = reader->read(rest);
    FARBLOCK_TRY(data);
    return file_.write(rest.begin, *data);
  }

  [[nodiscard]] std::uint64_t block_bytes() const {
    return std::max<std::uint64_t>(reflinker_.block_bytes(),
                                   source_.volume->info().block_size_bytes);
  }

  [[nodiscard]] Range first_unsaved(Range range) const {
    const std::lock_guard lock(mutex_);
    return saved_.first_absent(range);
  }

  Reflinker reflinker_;
  WriteThrottle& throttle_;
  CopyProgress& progress_;
  // The pauses let the admitted writes have the file's lock.
  Pacer pacer_{source_, 0.3, std::chrono::milliseconds(2)};
  bool sweeps_ = false;  // Guarded by `mutex_`.
};

Result<> reflink_all(ExportedVolume& source, const std::shared_ptr<ReflinkSaver>& saver,
                     WriteThrottle& throttle, const std::stop_token& stop) {
  const std::stop_callback on_stop(stop, [&] { saver->abandon(cancelled()); });
  auto thread = os::start_thread("fb-snap-link", [&] { saver->run(); });
  FARBLOCK_TRY(thread);
  if (const Result<> added = source.write_gate.add(saver, stop); !added) {
    saver->abandon(added.error());
  }
  // From now on only saved ranges get dirty.
  if (!reflinks_flush_whole_file(source.volume->regular_file())) throttle.stop();
  saver->begin_sweep();
  thread->join();
  source.write_gate.remove(*saver);
  return saver->outcome();
}

}  // namespace

Result<bool> copy_by_reflinks(ExportedVolume& source, std::uint64_t size_bytes, CopyFile& file,
                              CopyProgress& progress, const std::stop_token& stop) {
  const auto reflinker = Reflinker::create(source.volume->regular_file(), file, size_bytes);
  if (!reflinker) return false;
  const volume::Info& info = source.volume->info();
  const auto throttle = std::make_shared<WriteThrottle>(source);
  Result<> result = info.read_only ? Result<>() : throttle->clean(file.fd(), stop);
  if (result && stop.stop_requested()) result = fail(cancelled());
  if (info.io_outlives_process) throttle->stop();  // Direct writes dirty no page.
  const bool works = result && reflinker->works();
  if (works) {
    result = reflink_all(
        source,
        std::make_shared<ReflinkSaver>(source, size_bytes, file, *reflinker, *throttle, progress),
        *throttle, stop);
  }
  throttle->stop();
  FARBLOCK_TRY(result);
  return works;
}

}  // namespace farblock::exports::snapshots
