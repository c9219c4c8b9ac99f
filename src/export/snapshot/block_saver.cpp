#include "export/snapshot/block_saver.h"

#include <linux/magic.h>
#include <sys/uio.h>

#include "export/snapshot/zeros.h"
#include "os/file.h"
#include "os/thread/thread.h"

namespace farblock::exports::snapshots {
namespace {

// Up to this, copying on the worker is quicker than waking a thread.
constexpr std::uint64_t kMaxCachedBytes = 64 * kKiB;
// A larger change is a discard or a write-zeroes, for which it pays to look for holes.
constexpr std::uint64_t kMaxWriteBytes = 4 * kMiB;
// The storing thread lets a buffer fill for this long, so that it is woken rarely.
constexpr Duration kFillTime = std::chrono::milliseconds(5);
constexpr Duration kSpaceCheckInterval = std::chrono::milliseconds(200);

Duration processor_time_of_this_thread() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return std::chrono::seconds(time.tv_sec) + Duration(time.tv_nsec);
}

}  // namespace

BlockSaver::BlockSaver(ExportedVolume& source, CopyFile& file, Setup setup)
    : SavingGuard(source, setup.size_bytes,
                  UnitSet::unit_for(
                      setup.size_bytes,
                      std::max<std::uint64_t>(source.volume->info().block_size_bytes, 4 * kKiB)),
                  file),
      setup_(std::move(setup)),
      file_is_in_memory_(os::filesystem_type(setup_.local_file) == TMPFS_MAGIC),
      finder_(*source.volume, unit_bytes_),
      saved_data_(size_bytes_, unit_bytes_),
      cached_(kMaxCachedBytes),
      buffers_(setup_.buffers) {}

Result<> BlockSaver::start(const std::stop_token& stop) {
  for (Buffer& buffer : buffers_) {
    FARBLOCK_TRY(assign(buffer.memory, os::Mapping::anonymous(kStepBytes)));
    free_.push_back(&buffer);
  }
  if (setup_.may_reflink) {
    reflinker_ = Reflinker::create(source_.volume->regular_file(), file_, size_bytes_);
  }
  auto reader = SourceReader::create(*source_.volume);
  FARBLOCK_TRY(reader);
  FARBLOCK_TRY(assign(reading_thread_,
                      os::start_thread("fb-snap-read", [this, own = std::move(*reader)]() mutable {
                        read_on_demand(own);
                      })));
  FARBLOCK_TRY(
      assign(storing_thread_, os::start_thread("fb-snap-store", [this] { store_until_ended(); })));
  return source_.write_gate.add(shared_from_this(), stop);
}

Result<> BlockSaver::stop() {
  Result<> result = conclude();
  source_.write_gate.remove(*this);
  reading_thread_ = {};
  storing_thread_ = {};
  return result;
}

void BlockSaver::on_ended() {
  queued_.notify_all();
  stored_.notify_all();
}

Result<> BlockSaver::save(Range range, SourceReader& reader) {
  std::unique_lock lock(mutex_);
  range.begin = saved_.first_absent(range).begin;
  lock.unlock();
  if (range.empty()) return {};
  const auto data = reader.read(range);
  FARBLOCK_TRY(data);
  std::vector<Range> runs;
  lock.lock();
  for (Range run = saved_.first_absent(range); !run.empty();
       run = saved_.first_absent({run.end, range.end})) {
    runs.push_back(run);
  }
  saved_.insert(range);
  lock.unlock();
  if (!is_all_zeros(*data)) FARBLOCK_TRY(file_.check_room(range.size()));
  for (const Range run : runs) {
    FARBLOCK_TRY(file_.write(run.begin, data->subspan(run.begin - range.begin, run.size())));
  }
  return {};
}

void BlockSaver::skip(Range range) {
  const std::lock_guard lock(mutex_);
  saved_.insert(range);
}

Range BlockSaver::first_saved(Range range) const {
  const std::lock_guard lock(mutex_);
  return saved_.first_present(range);
}

Range BlockSaver::first_saved_data(Range range) const {
  const std::lock_guard lock(mutex_);
  return saved_data_.first_present(range);
}

Result<> BlockSaver::await_stored(Range range) {
  std::unique_lock lock(mutex_);
  const auto overlaps = [&](Range piece) { return !piece.within(range).empty(); };
  std::size_t needed = queue_.size();
  while (needed != 0 && std::ranges::none_of(queue_[needed - 1]->pieces, overlaps)) --needed;
  if (needed != 0) {
    const std::uint64_t goal = stored_buffers_ + needed;
    ++awaiting_store_;
    queued_.notify_one();
    stored_.wait(lock, [&] { return stored_buffers_ >= goal || ended(); });
    --awaiting_store_;
  }
  lock.unlock();
  return outcome();
}

// The callers of the next four hold `mutex_`.

// The last free buffer is left to the reading thread, or small changes could starve the large.
void BlockSaver::save_without_waiting(Range units) {
  if (units.size() > kMaxCachedBytes || free_.size() < 2 ||
      !units.within(being_reflinked_).empty()) {
    return;
  }
  if (const Bytes data = read_cached(units); !data.empty()) keep(units, data);
}

Bytes BlockSaver::read_cached(Range units) {
  const std::span<std::byte> memory = source_.volume->direct_access().memory;
  if (!memory.empty()) return memory.subspan(units.begin, units.size());
  if (setup_.local_file < 0 || source_.volume->info().io_outlives_process) return {};
  const iovec segment{cached_.data(), units.size()};
  const ssize_t got =
      preadv2(setup_.local_file, &segment, 1, units.begin, file_is_in_memory_ ? 0 : RWF_NOWAIT);
  return std::cmp_equal(got, units.size()) ? Bytes(cached_.data(), units.size()) : Bytes();
}

// Saves those units of the range that are not saved yet. A buffer must be free.
void BlockSaver::keep(Range range, Bytes data) {
  for (Range run = saved_.first_absent(range); !run.empty();
       run = saved_.first_absent({run.end, range.end})) {
    for (std::uint64_t at = run.begin; at < run.end; at += unit_bytes_) {
      const Bytes unit = data.subspan(at - range.begin, std::min(unit_bytes_, run.end - at));
      if (!is_all_zeros(unit)) enqueue(at, unit);
    }
  }
  saved_.insert(range);
}

void BlockSaver::enqueue(std::uint64_t offset_bytes, Bytes data) {
  if (queue_.size() <= (storing_ ? 1U : 0U) || queue_.back()->used_bytes == kStepBytes) {
    FARBLOCK_ASSERT(!free_.empty());
    queue_.push_back(free_.back());
    free_.pop_back();
    queued_.notify_one();
  }
  Buffer& buffer = *queue_.back();
  std::memcpy(buffer.memory.data() + buffer.used_bytes, data.data(), data.size());
  buffer.used_bytes += unit_bytes_;  // Also for the volume's last unit, which may be shorter.
  const Range piece{offset_bytes, offset_bytes + data.size()};
  if (!buffer.pieces.empty() && buffer.pieces.back().end == piece.begin) {
    buffer.pieces.back().end = piece.end;
  } else {
    buffer.pieces.push_back(piece);
  }
  saved_data_.insert(piece);
}

void BlockSaver::read_on_demand(SourceReader& reader) {
  std::unique_lock lock(mutex_);
  while (true) {
    std::vector<Demand> waiting = demands();
    if (ended()) return;
    if (waiting.empty()) {
      demanded_.wait(lock);
      continue;
    }
    lock.unlock();
    const Result<> served = serve(std::move(waiting), reader);
    lock.lock();
    if (!served) fail_locked(served.error());
  }
}

// Does one step. Writes go first, but leave a part of it to the oldest of the larger changes.
Result<> BlockSaver::serve(std::vector<Demand> demands, SourceReader& reader) {
  const auto is_small = [](const Demand& demand) { return demand.units.size() <= kMaxWriteBytes; };
  const std::span large(std::stable_partition(demands.begin(), demands.end(), is_small),
                        demands.end());
  std::vector<Range> reads;
  std::uint64_t room_bytes = kStepBytes;
  const auto plan = [&](Range range, std::uint64_t max_bytes) {
    range = range.first(std::min(round_down(max_bytes, unit_bytes_), room_bytes));
    if (range.empty()) return;
    reads.push_back(range);
    room_bytes -= round_up(range.size(), unit_bytes_);
  };
  if (!large.empty()) {
    const auto data = skip_or_reflink(large.front().rest);
    FARBLOCK_TRY(data);
    plan(*data,
         large.size() == demands.size() ? kStepBytes : std::max(kStepBytes / 4, unit_bytes_));
  }
  for (const Demand& demand : std::span(demands).first(demands.size() - large.size())) {
    plan(demand.rest, kStepBytes);
  }
  if (reads.empty()) return {};
  auto data = reader.read(reads);
  FARBLOCK_TRY(data);

  std::unique_lock lock(mutex_);
  if (!stored_.wait_for(lock, setup_.patience, [&] { return !free_.empty() || ended(); })) {
    return fail(Errc::kIo,
                "the storage for its old blocks took no data for {} s, so the volume's writer was "
                "let through; check that storage",
                in_seconds(setup_.patience));
  }
  if (ended()) return {};
  for (const Range range : reads) {
    keep(range, *data);
    *data = data->subspan(range.size());
  }
  return {};
}

// Saves what it can of the start of a large change with no copy. Returns what is to be read.
Result<Range> BlockSaver::skip_or_reflink(Range demand) {
  const auto data = finder_.first_data(demand);
  FARBLOCK_TRY(data);
  skip({demand.begin, data->begin});
  const auto reflinked = reflink_start_of(*data);
  FARBLOCK_TRY(reflinked);
  return *reflinked ? Range{} : *data;
}

Result<bool> BlockSaver::reflink_start_of(Range data) {
  if (!reflinker_) return false;
  data.end = std::min(data.end, reflinker_->end_bytes(unit_bytes_));
  if (data.size() < kStepBytes) return false;
  FARBLOCK_TRY(file_.check_room(0));
  Range piece = reflinker_->first_piece(data, unit_bytes_);
  std::unique_lock lock(mutex_);
  // A reflink cannot be taken back in part, so no worker may save and change these units meanwhile.
  piece = being_reflinked_ = saved_.first_absent(piece);
  lock.unlock();
  const bool done = piece.empty() || reflinker_->reflink(piece).has_value();
  lock.lock();
  being_reflinked_ = {};
  if (!done) {
    reflinker_.reset();
    return false;
  }
  saved_.insert(piece);
  saved_data_.insert(piece);
  return true;
}

void BlockSaver::store_until_ended() {
  DirtyLimit dirty(file_.fd());
  std::unique_lock lock(mutex_);
  while (!ended()) {
    Buffer* const buffer = next_to_store(lock);
    lock.unlock();
    const Result<> stored = store(buffer, dirty);
    storing_time_ = processor_time_of_this_thread();
    lock.lock();
    if (!stored) fail_locked(stored.error());
    if (buffer == nullptr) continue;
    buffer->used_bytes = 0;
    buffer->pieces.clear();
    free_.push_back(buffer);
    queue_.pop_front();
    storing_ = false;
    ++stored_buffers_;
    stored_.notify_all();
  }
  lock.unlock();
  if (const Result<> end = conclude(); !end && setup_.on_failure) setup_.on_failure(end.error());
}

// Returns null if there was nothing for a while.
BlockSaver::Buffer* BlockSaver::next_to_store(std::unique_lock<std::mutex>& lock) {
  queued_.wait_for(lock, kSpaceCheckInterval, [&] { return !queue_.empty() || ended(); });
  if (queue_.empty()) return nullptr;
  queued_.wait_for(lock, kFillTime,
                   [&] { return queue_.size() > 1 || awaiting_store_ != 0 || ended(); });
  storing_ = !ended();
  return storing_ ? queue_.front() : nullptr;
}

Result<> BlockSaver::store(const Buffer* buffer, DirtyLimit& dirty) {
  // Other programs may have used the reserve up, and they cannot ask for our space.
  if (buffer == nullptr) return file_.holds_data() ? file_.check_room(0) : file_.check_intact();
  FARBLOCK_TRY(file_.check_room(buffer->used_bytes));
  const std::byte* data = buffer->memory.data();
  for (const Range piece : buffer->pieces) {
    FARBLOCK_TRY(file_.write(piece.begin, {data, piece.size()}));
    data += round_up(piece.size(), unit_bytes_);
    dirty.note(piece);
  }
  return {};
}

}  // namespace farblock::exports::snapshots
