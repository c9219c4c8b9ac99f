#include "tools/copy/pipeline.h"

#include <condition_variable>
#include <deque>
#include <mutex>

#include "os/error.h"
#include "os/thread/thread.h"

namespace farblock::tools {
namespace {

/// Passes chunks from one thread to the other.
class ChunkChannel {
 public:
  /// For full chunks, which keep their order.
  explicit ChunkChannel(os::EventFd arrival) : arrival_(std::move(arrival)) {}

  /// For empty chunks. It lets out only `allowed()` of them at a time, and the last to return goes
  /// first, so that no more memory is touched than is needed.
  ChunkChannel(os::EventFd arrival, const ChunkMemory& memory, std::function<std::size_t()> allowed)
      : arrival_(std::move(arrival)), slots_(memory.slots()), allowed_(std::move(allowed)) {
    for (std::size_t slot = 0; slot < slots_; ++slot) chunks_.push_back({slot, memory.slot(slot)});
  }

  void push(const Chunk& chunk) {
    std::unique_lock lock(mutex_);
    allowed_ ? chunks_.push_front({chunk.slot, chunk.data}) : chunks_.push_back(chunk);
    if (watched_ && !std::exchange(signalled_, true)) arrival_.signal();
    lock.unlock();
    changed_.notify_one();
  }

  /// No more chunks will come.
  void close() {
    const std::lock_guard lock(mutex_);
    closed_ = true;
    changed_.notify_one();
  }

  /// Returns nothing if there is no chunk; the next push() then makes fd() readable. With `wait`,
  /// it returns nothing only if none will come.
  std::optional<Chunk> pop(bool wait) {
    std::unique_lock lock(mutex_);
    if (std::exchange(signalled_, false)) arrival_.clear();
    watched_ = false;
    changed_.wait(lock, [&] { return has_chunk() || closed_ || !wait; });
    watched_ = !has_chunk();
    if (watched_) return std::nullopt;
    const Chunk chunk = chunks_.front();
    chunks_.pop_front();
    return chunk;
  }

  [[nodiscard]] int fd() const { return arrival_.fd(); }

 private:
  [[nodiscard]] bool has_chunk() const {
    return !chunks_.empty() && (!allowed_ || slots_ - chunks_.size() < allowed_());
  }

  const os::EventFd arrival_;
  const std::size_t slots_ = 0;
  const std::function<std::size_t()> allowed_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Chunk> chunks_;
  bool closed_ = false;
  bool watched_ = false;
  bool signalled_ = false;
};

/// Passes each chunk from `in` through `end` and `then` to `out`. It blocks on the other thread
/// only with no request in flight, which would time out while a slow pipe holds up that thread.
Result<> process_chunks(CopyEnd& end, ChunkChannel& in, ChunkChannel& out, const ChunkHook& then) {
  std::deque<Chunk> started;
  bool ended = false;
  while (!ended || !started.empty()) {
    const bool has_room = !ended && started.size() < end.depth();
    std::optional<Chunk> next = has_room ? in.pop(false) : std::nullopt;
    if (!next && started.empty()) {
      const auto settled = end.settle(in.fd());
      FARBLOCK_TRY(settled);
      if (!*settled) continue;
      next = in.pop(true);
      if (!next) return {};
    }
    if (next) {
      FARBLOCK_TRY(end.start(*next));
      ended = next->size_bytes == 0;
      if (!ended) started.push_back(*next);
      continue;
    }
    const auto finished = end.finish(started.front(), has_room ? in.fd() : -1);
    FARBLOCK_TRY(finished);
    if (!*finished) continue;
    FARBLOCK_TRY(then(started.front()));
    out.push(started.front());
    started.pop_front();
  }
  return {};
}

}  // namespace

PipelineResult run_pipeline(CopySource& source, CopyDestination& destination,
                            const ChunkMemory& memory, const ChunkHook& on_read,
                            const ChunkHook& on_written) {
  auto emptied = os::EventFd::create();
  auto filled = os::EventFd::create();
  if (!emptied || !filled) return {.read = fail((emptied ? filled : emptied).error())};
  ChunkChannel empty(std::move(*emptied), memory,
                     [&] { return kBaseSlots + source.extra_slots() + destination.extra_slots(); });
  ChunkChannel full(std::move(*filled));
  PipelineResult result;
  auto reader = os::start_thread("copy-read", [&] {
    result.read = process_chunks(source, empty, full, on_read);
    full.close();
  });
  if (!reader) return {.read = fail(reader.error())};
  result.written = process_chunks(destination, full, empty, on_written);
  empty.close();
  source.cancel();
  reader->join();
  return result;
}

Result<> read_all(CopySource& source, const ChunkMemory& memory, const ChunkHook& on_read) {
  auto emptied = os::EventFd::create();
  FARBLOCK_TRY(emptied);
  ChunkChannel empty(std::move(*emptied), memory,
                     [&] { return kBaseSlots + source.extra_slots(); });
  return process_chunks(source, empty, empty, on_read);
}

}  // namespace farblock::tools
