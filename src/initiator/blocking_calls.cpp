// Splits a blocking call into pieces, and pipelines them through a registered bounce buffer.
#include "initiator/blocking_calls.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cstring>

#include "block/range.h"
#include "os/bytes.h"
#include "os/error.h"

namespace farblock::initiator {
namespace {

constexpr std::uint32_t kPieces = 4;
constexpr std::uint32_t kPieceBytes = 256 * 1024;
constexpr std::size_t kMaxBounceQueues = 32;

std::string describe_request(const IoRequest& request) {
  if (request.op == block::Op::kFlush) return "flush";
  constexpr std::array kVerbs = {"read", "write", "flush", "discard", "zero"};
  return fmt::format("{} {} bytes at offset {}", kVerbs[block::index_of(request.op)],
                     request.size_bytes, request.offset_bytes);
}

}  // namespace

class BlockingCalls::BounceQueue {
 public:
  static Result<std::unique_ptr<BounceQueue>> open(Backend& backend, const DiskInfo& info,
                                                   bool writable) {
    auto queue = Internals::open_queue(backend, std::min(kPieces, info.max_depth), writable);
    FARBLOCK_TRY(queue);
    auto bounce = Internals::allocate(backend, kPieces * kPieceBytes);
    FARBLOCK_TRY(bounce);
    return std::make_unique<BounceQueue>(std::move(*bounce), std::move(*queue), info);
  }

  BounceQueue(Buffer bounce, Queue queue, const DiskInfo& info)
      : bounce_(std::move(bounce)),
        queue_(std::move(queue)),
        pieces_(std::min(kPieces, info.max_depth)),
        piece_bytes_(
            round_down(std::min(kPieceBytes, info.max_request_bytes), info.block_size_bytes)) {}

  Errc run(const IoRequest& request, std::byte* data) {
    const std::uint64_t offset = request.offset_bytes;
    switch (request.op) {
      case block::Op::kFlush: return finish(queue_.flush(0));
      case block::Op::kDiscard: return finish(queue_.discard(offset, request.size_bytes, 0));
      case block::Op::kWriteZeroes:
        return finish(queue_.write_zeroes(offset, request.size_bytes, 0, request.options));
      case block::Op::kRead:
      case block::Op::kWrite: break;
    }
    return transfer(request, {data, request.size_bytes});
  }

 private:
  IoCompletion next_completion() {
    IoCompletion done{};
    while (queue_.wait({&done, 1}, std::chrono::hours(1)) == 0) continue;
    return done;
  }

  Errc finish(Errc started) { return started == Errc::kOk ? next_completion().status : started; }

  std::byte* piece(std::uint64_t index) { return bounce_.data() + index * kPieceBytes; }

  Errc start_piece(const IoRequest& request, std::uint64_t index, std::uint64_t at_bytes) {
    const std::span<std::byte> part = parts_[index];
    const Segment segment = bounce_.segment(index * kPieceBytes, part.size());
    const std::uint64_t offset = request.offset_bytes + at_bytes;
    if (request.op == block::Op::kRead) return queue_.read(offset, segment, index);
    std::memcpy(piece(index), part.data(), part.size());
    const Errc started = queue_.write(offset, segment, index, request.options);
    queue_.submit();  // The target works on it while the next piece is copied.
    return started;
  }

  Errc transfer(const IoRequest& request, std::span<std::byte> data) {
    Errc result = Errc::kOk;
    std::size_t started_bytes = 0;
    std::uint32_t in_flight = 0;
    const auto start_next = [&](std::uint64_t index) {
      if (result != Errc::kOk || started_bytes == data.size()) return;
      parts_[index] =
          data.subspan(started_bytes, std::min(piece_bytes_, data.size() - started_bytes));
      result = start_piece(request, index, started_bytes);
      started_bytes += parts_[index].size();
      if (result == Errc::kOk) ++in_flight;
    };
    for (std::uint32_t index = 0; index < pieces_; ++index) start_next(index);
    while (in_flight > 0) {
      const IoCompletion done = next_completion();
      --in_flight;
      if (result == Errc::kOk) result = done.status;
      if (result == Errc::kOk && request.op == block::Op::kRead) {
        std::memcpy(parts_[done.tag].data(), piece(done.tag), parts_[done.tag].size());
      }
      start_next(done.tag);
    }
    return result;
  }

  Buffer bounce_;
  Queue queue_;  // Destroyed first, so that no request uses the buffer.
  const std::uint32_t pieces_;
  const std::size_t piece_bytes_;
  std::array<std::span<std::byte>, kPieces> parts_;  // The caller's memory for each piece.
};

BlockingCalls::BlockingCalls(Backend& backend, bool writable)
    : backend_(backend), writable_(writable) {}

BlockingCalls::~BlockingCalls() = default;

Result<> BlockingCalls::run(const IoRequest& request, std::byte* data) {
  const DiskInfo info = backend_.info();
  const Result<> checked = check(request, info);
  auto queue = checked ? take(info) : fail(checked.error());
  if (!queue) return fail(queue.error(), "cannot {}", describe_request(request));
  const Errc status = (*queue)->run(request, data);
  put_back(std::move(*queue));
  if (status == Errc::kOk) return {};
  const std::string cause = backend_.explain(status);
  return fail(status, "cannot {}: {}", describe_request(request),
              cause.empty() ? describe(status) : cause);
}

// A call is split into several requests, so it is checked whole before any of them starts.
Result<> BlockingCalls::check(const IoRequest& request, const DiskInfo& info) const {
  if (info.size_bytes == 0) return fail(Errc::kDisconnected, "the disk has not attached yet");
  switch (block::check_range(request.op, request.offset_bytes, request.size_bytes,
                             {info.size_bytes, info.block_size_bytes, writable_})) {
    case Errc::kOk: return {};
    case Errc::kReadOnly: return fail(Errc::kReadOnly, "the disk was not opened for writing");
    case Errc::kOutOfRange:
      return fail(Errc::kOutOfRange, "the volume ends at {}", info.size_bytes);
    default:
      return fail(Errc::kInvalidArgument, "both must be multiples of the block size, {}",
                  info.block_size_bytes);
  }
}

Result<std::unique_ptr<BlockingCalls::BounceQueue>> BlockingCalls::take(const DiskInfo& info) {
  std::unique_lock lock(mutex_);
  std::size_t limit = std::clamp<std::size_t>(info.max_queues, 1, kMaxBounceQueues);
  for (;;) {
    returned_.wait(lock, [&] { return !idle_.empty() || taken_ < limit; });
    ++taken_;
    if (!idle_.empty()) {
      auto queue = std::move(idle_.back());
      idle_.pop_back();
      return queue;
    }
    lock.unlock();
    auto opened = BounceQueue::open(backend_, info, writable_);
    if (opened) return opened;
    lock.lock();
    --taken_;
    returned_.notify_all();
    // The application has the other queues: share those of the pool.
    if (taken_ == 0 && idle_.empty()) return opened;
    limit = std::max<std::size_t>(taken_, 1);
  }
}

void BlockingCalls::put_back(std::unique_ptr<BounceQueue> queue) {
  const std::lock_guard lock(mutex_);
  --taken_;
  idle_.push_back(std::move(queue));
  returned_.notify_one();
}

bool BlockingCalls::close_idle() {
  std::vector<std::unique_ptr<BounceQueue>> closing;
  const std::lock_guard lock(mutex_);
  closing.swap(idle_);
  return !closing.empty();
}

}  // namespace farblock::initiator
