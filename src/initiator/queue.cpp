// Queue: checks each request once, for every backend, and waits for completions.
#include "block/range.h"
#include "initiator/session.h"
#include "os/bytes.h"
#include "os/error.h"
#include "os/fd.h"
#include "os/thread/waiter.h"

namespace farblock {
namespace {

using initiator::IoRequest;
using initiator::QueueBackend;
using os::CallerCheck;

QueueBackend& backend_in(const std::unique_ptr<QueueBackend>& backend) {
  return os::not_moved_from(backend, "a Queue");
}

// False in a child of fork().
[[gnu::always_inline]] inline bool admit(QueueBackend& backend) {
  return __builtin_expect(backend.caller.is_usual(), 1) || backend.caller.admit_slowly();
}

[[gnu::always_inline]] inline Errc start(QueueBackend& backend, const IoRequest& request) {
  if (!admit(backend)) return Errc::kDisconnected;
  const CallerCheck::Call call(backend.caller, CallerCheck::kPost);
  return backend.start(request);
}

[[gnu::always_inline]] inline Errc start_range(QueueBackend& backend, const IoRequest& request) {
  const QueueBackend::Limits& limits = backend.limits;
  if (request.op != block::Op::kRead && !limits.writable) return Errc::kReadOnly;
  if (!block::is_aligned(request.offset_bytes, request.size_bytes, limits.block_size_bytes)) {
    return Errc::kInvalidArgument;
  }
  return start(backend, request);
}

[[gnu::always_inline]] inline Errc start_transfer(QueueBackend& backend, IoRequest request) {
  const QueueBackend::Limits& limits = backend.limits;
  if (request.segments.size() > limits.max_segments) return Errc::kInvalidArgument;
  const initiator::BufferTable& table = *limits.table;
  std::uint64_t size_bytes = 0;
  for (const Segment& segment : request.segments) {
    if (!table.has(segment.memory.id()) ||
        !within(segment.offset_bytes, segment.size_bytes, segment.memory->bytes.size())) {
      return Errc::kInvalidArgument;
    }
    size_bytes += segment.size_bytes;
  }
  if (size_bytes > limits.max_request_bytes) return Errc::kInvalidArgument;
  request.size_bytes = size_bytes;
  return start_range(backend, request);
}

}  // namespace

initiator::QueueBackend::~QueueBackend() {
  if (!limits.table) return;
  limits.table->remove_queue(buffers);
  limits.table->release_unused();
}

Result<Queue> initiator::Internals::open_queue(Backend& backend, std::uint32_t depth,
                                               bool writable) {
  const DiskInfo info = backend.info();
  if (info.size_bytes == 0) {
    return fail(Errc::kDisconnected, "cannot open a queue before the disk has attached");
  }
  if (depth == 0 || depth > info.max_depth) {
    return fail(Errc::kInvalidArgument, "a queue's depth is 1 to {} on this disk, not {}",
                info.max_depth, depth);
  }
  auto opened = backend.open_queue(depth);
  FARBLOCK_TRY(opened);
  Queue queue;
  queue.backend_ = std::move(*opened);
  queue.backend_->limits = {backend.buffers, info.block_size_bytes, info.max_request_bytes,
                            info.max_segments, writable};
  backend.buffers->add_queue(queue.backend_->buffers);
  return queue;
}

fabric::Counters initiator::counters_of(const Queue& queue) {
  return Internals::backend_of(queue).counters();
}

Queue::Queue() = default;
Queue::Queue(Queue&&) noexcept = default;

Queue& Queue::operator=(Queue&& other) noexcept {
  return os::move_assign(*this, other, &Queue::backend_);
}

Queue::~Queue() {
  if (backend_ && !admit(*backend_)) os::leave_to_parent(backend_);
}

Errc Queue::read(std::uint64_t offset_bytes, std::span<const Segment> segments, std::uint64_t tag) {
  return start_transfer(backend_in(backend_),
                        {block::Op::kRead, {}, offset_bytes, 0, segments, tag});
}

Errc Queue::write(std::uint64_t offset_bytes, std::span<const Segment> segments, std::uint64_t tag,
                  IoOptions options) {
  return start_transfer(backend_in(backend_),
                        {block::Op::kWrite, options, offset_bytes, 0, segments, tag});
}

Errc Queue::flush(std::uint64_t tag) {
  return start(backend_in(backend_), {block::Op::kFlush, {}, 0, 0, {}, tag});
}

Errc Queue::discard(std::uint64_t offset_bytes, std::uint64_t size_bytes, std::uint64_t tag) {
  return start_range(backend_in(backend_),
                     {block::Op::kDiscard, {}, offset_bytes, size_bytes, {}, tag});
}

Errc Queue::write_zeroes(std::uint64_t offset_bytes, std::uint64_t size_bytes, std::uint64_t tag,
                         IoOptions options) {
  return start_range(backend_in(backend_),
                     {block::Op::kWriteZeroes, options, offset_bytes, size_bytes, {}, tag});
}

void Queue::submit() {
  QueueBackend& backend = backend_in(backend_);
  if (!admit(backend)) return;
  const CallerCheck::Call call(backend.caller, CallerCheck::kPost);
  backend.submit();
}

std::size_t Queue::poll(std::span<IoCompletion> out) {
  QueueBackend& backend = backend_in(backend_);
  if (!admit(backend)) return backend.fail_inherited(out);
  const CallerCheck::Call call(backend.caller, CallerCheck::kPoll);
  return backend.poll(out);
}

std::size_t Queue::wait(std::span<IoCompletion> out, std::chrono::nanoseconds timeout) {
  QueueBackend& backend = backend_in(backend_);
  if (!admit(backend)) return backend.fail_inherited(out);
  const CallerCheck::Call call(backend.caller, CallerCheck::kWait);
  std::size_t count = backend.poll(out);
  if (count == 0 && !out.empty() && timeout > Duration::zero()) {
    os::Waiter::of_this_thread().wait(
        os::Awaited::kAnswer, timeout, [&] { return (count = backend.poll(out)) != 0; },
        [&](Duration left) {
          if (backend.arm()) os::wait_readable(backend.fd(), left);
        });
  }
  if (count > 1) os::Waiter::of_this_thread().count_requests(count);
  return count;
}

int Queue::fd() const { return backend_in(backend_).fd(); }

bool Queue::arm() {
  QueueBackend& backend = backend_in(backend_);
  if (!admit(backend)) return false;
  const CallerCheck::Call call(backend.caller, CallerCheck::kPoll);
  return backend.arm();
}

}  // namespace farblock
