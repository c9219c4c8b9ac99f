#include "tools/copy/extent_reader.h"

#include "os/bytes.h"
#include "os/error.h"
#include "os/thread/thread.h"

namespace farblock::tools {
namespace {

/// Enough for several round trips of the deepest window.
constexpr std::size_t kMaxExtentsAhead = 2048;

}  // namespace

Result<std::unique_ptr<ExtentReader>> ExtentReader::create(Disk& disk, std::uint64_t start,
                                                           std::uint64_t end) {
  auto reader = std::make_unique<ExtentReader>(disk, start, end);
  FARBLOCK_TRY(assign(reader->thread_,
                      os::start_thread("copy-extents", [&own = *reader] { own.fetch_all(); })));
  return reader;
}

ExtentReader::~ExtentReader() {
  const std::lock_guard lock(mutex_);
  stopping_ = true;
  consumed_.notify_one();
}

void ExtentReader::fetch_all() {
  std::unique_lock lock(mutex_);
  while (!failure_) {
    consumed_.wait(lock, [&] { return stopping_ || data_.size() < kMaxExtentsAhead; });
    const std::uint64_t start = known_end_;
    if (stopping_ || start >= end_) return;
    lock.unlock();
    const auto map = disk_.extents(start, end_ - start);
    lock.lock();
    if (map) {
      data_.insert(data_.end(), map->data.begin(), map->data.end());
      known_end_ = std::max(known_end_, map->end_bytes);
    } else {
      failure_ = map.error();
    }
    fetched_.notify_one();
  }
}

// Nobody will ask about what lies before `start`, so the next fetch may leave that out.
void ExtentReader::skip_to(std::uint64_t start) {
  known_end_ = std::max(known_end_, round_down(start, kChunkUnitBytes));
  while (!data_.empty() && data_.front().offset_bytes + data_.front().size_bytes <= start) {
    data_.pop_front();
  }
  if (data_.size() < kMaxExtentsAhead) consumed_.notify_one();
}

Extent ExtentReader::first_data(std::uint64_t start, std::uint64_t end) const {
  return clip(data_.empty() ? Extent{known_end_, UINT64_MAX - known_end_} : data_.front(), start,
              end);
}

Result<Extent> ExtentReader::next_data(std::uint64_t start, std::uint64_t end) {
  std::unique_lock lock(mutex_);
  for (;; fetched_.wait(lock)) {
    skip_to(start);
    if (!data_.empty() || known_end_ >= std::min(end, end_)) return first_data(start, end);
    if (failure_) return fail(*failure_);
  }
}

Extent ExtentReader::next_known_data(std::uint64_t start, std::uint64_t end) {
  const std::lock_guard lock(mutex_);
  skip_to(start);
  return first_data(start, end);
}

}  // namespace farblock::tools
