#include "volume/io_channel.h"

#include <sys/epoll.h>

#include <mutex>
#include <thread>

#include "block/range.h"
#include "os/error.h"
#include "volume/blocking_executor.h"
#include "volume/file/uring.h"

namespace farblock::volume {
namespace {

Errc check(const Volume& volume, const Request& request) {
  const Info& info = volume.info();
  const Errc result =
      block::check_range(request.operation, request.offset_bytes, request.length_bytes,
                         {volume.size_bytes(), info.block_size_bytes, !info.read_only});
  if (result != Errc::kOk || !block::moves_data(request.operation)) return result;
  std::uint64_t total_bytes = 0;
  for (const iovec& segment : request.segments) total_bytes += segment.iov_len;
  return total_bytes == request.length_bytes ? Errc::kOk : Errc::kInvalidArgument;
}

struct StateSlots {
  std::mutex mutex;
  std::vector<std::size_t> free_indexes;
  std::size_t next_index = 0;
  std::uint64_t last_id = 0;
};

// Never destroyed, because a background thread may close a volume while the process exits.
StateSlots& state_slots() {
  static auto* const slots = new StateSlots;
  return *slots;
}

}  // namespace

StateSlot::StateSlot() {
  StateSlots& slots = state_slots();
  const std::lock_guard lock(slots.mutex);
  if (slots.free_indexes.empty()) slots.free_indexes.push_back(slots.next_index++);
  index = slots.free_indexes.back();
  slots.free_indexes.pop_back();
  id = ++slots.last_id;
}

StateSlot::~StateSlot() {
  const std::lock_guard lock(state_slots().mutex);
  state_slots().free_indexes.push_back(index);
}

Result<std::unique_ptr<IoChannel>> IoChannel::create() {
  auto epoll = os::Epoll::create();
  FARBLOCK_TRY(epoll);
  auto wakeup = os::EventFd::create();
  FARBLOCK_TRY(wakeup);
  FARBLOCK_TRY(epoll->add(wakeup->fd(), EPOLLIN, nullptr));
  std::unique_ptr<IoChannel> channel(new IoChannel(std::move(*epoll), std::move(*wakeup)));
  if (auto ring = Uring::create()) {
    channel->ring_ = std::move(*ring);
    FARBLOCK_TRY(channel->epoll_.add(channel->ring_->fd(), EPOLLIN, nullptr));
  }
  return channel;
}

IoChannel::IoChannel(os::Epoll epoll, os::EventFd wakeup)
    : epoll_(std::move(epoll)), wakeup_(std::move(wakeup)) {}

IoChannel::~IoChannel() {
  while (in_flight_ != 0) {
    for (RequestList dropped = take_completed(); dropped.try_pop() != nullptr;) --in_flight_;
    if (in_flight_ != 0 && arm()) os::wait_readable(fd(), std::chrono::seconds(1));
  }
  while (posting_threads_.load() != 0) std::this_thread::yield();
}

void IoChannel::start(Volume& volume, Request& request) {
  ++in_flight_;
  request.volume = &volume;
  request.channel = this;
  const Errc checked = check(volume, request);
  const bool is_empty = request.length_bytes == 0 && request.operation != block::Op::kFlush;
  if (checked != Errc::kOk || is_empty) return complete(request, checked);
  volume.execute(request);
}

void IoChannel::submit() {
  if (ring_) ring_->submit();
}

void IoChannel::wake_after_batch(BlockingExecutor& executor) {
  if (executor_to_wake_ != &executor) wake_executor();
  executor_to_wake_ = &executor;
}

void IoChannel::wake_executor() {
  if (executor_to_wake_ != nullptr) std::exchange(executor_to_wake_, nullptr)->wake();
}

// With no ring, threads do all I/O. A process's files stay open until its last thread has ended.
std::optional<unsigned> IoChannel::keep_open(int fd) { return ring_ ? ring_->keep_open(fd) : 0; }

void IoChannel::let_close(unsigned handle) {
  if (ring_) ring_->let_close(handle);
}

inline RequestList IoChannel::take_completed() {
  if (std::exchange(armed_, false)) {
    wants_wakeup_ = false;
    wakeup_.clear();
  }
  if (in_flight_ == 0) return {};
  wake_executor();
  if (ring_) {
    ring_->release_buffered_reads();
    ring_->submit();
    ring_->reap();
  }
  if (posted_.load(std::memory_order_relaxed) != nullptr) {
    Request* oldest = nullptr;  // The stack, reversed.
    for (Request* request = posted_.exchange(nullptr); request != nullptr;) {
      Request* older = std::exchange(request->next, oldest);
      oldest = std::exchange(request, older);
    }
    while (oldest != nullptr) completed_.push(*std::exchange(oldest, oldest->next));
  }
  return std::exchange(completed_, {});
}

bool IoChannel::poll() {
  RequestList batch = take_completed();
  if (batch.empty()) return false;
  while (Request* request = batch.try_pop()) {
    --in_flight_;
    request->on_complete(*request);
  }
  return true;
}

bool IoChannel::arm() {
  wake_executor();
  armed_ = true;
  wants_wakeup_ = true;
  return posted_.load() == nullptr && completed_.empty() && !(ring_ && ring_->has_work());
}

void IoChannel::wake() {
  if (wants_wakeup_.load() && wants_wakeup_.exchange(false)) wakeup_.signal();
}

void IoChannel::complete(Request& request, Errc result) {
  request.result = result;
  completed_.push(request);
  if (armed_) wake();
}

void IoChannel::post_completion(Request& request, Errc result) {
  // Once the request is on the stack, only this count keeps the channel from being destroyed.
  ++posting_threads_;
  request.result = result;
  request.next = posted_.load(std::memory_order_relaxed);
  while (!posted_.compare_exchange_weak(request.next, &request)) continue;
  wake();
  --posting_threads_;
}

}  // namespace farblock::volume
