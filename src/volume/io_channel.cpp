// Checks requests, and gathers their results from the worker, the kernel and other threads.
#include <sys/epoll.h>

#include <array>
#include <atomic>
#include <thread>

#include "os/bytes.h"
#include "os/error.h"
#include "os/fd.h"
#include "volume/file/uring.h"
#include "volume/request_list.h"
#include "volume/volume.h"

namespace farblock::volume {
namespace {

Errc check(const Volume& volume, const Request& request) {
  const Info& info = volume.info();
  if (request.operation == block::Op::kFlush) return Errc::kOk;
  if (info.read_only && request.operation != block::Op::kRead) return Errc::kReadOnly;
  if (!within(request.offset_bytes, request.length_bytes, volume.size_bytes())) {
    return Errc::kOutOfRange;
  }
  if (((request.offset_bytes | request.length_bytes) & (info.block_size_bytes - 1)) != 0) {
    return Errc::kInvalidArgument;
  }
  if (request.operation != block::Op::kRead && request.operation != block::Op::kWrite) {
    return Errc::kOk;
  }
  std::uint64_t total_bytes = 0;
  for (const iovec& segment : request.segments) total_bytes += segment.iov_len;
  return total_bytes == request.length_bytes ? Errc::kOk : Errc::kInvalidArgument;
}

}  // namespace

struct IoChannel::State {
  State(os::Epoll set, os::EventFd event) : epoll(std::move(set)), bell(std::move(event)) {}

  void wake() {
    if (wants_bell.load() && wants_bell.exchange(false)) bell.signal();
  }

  void take_remote() {
    if (remote.load(std::memory_order_relaxed) == nullptr) return;
    Request* oldest = nullptr;
    for (Request* request = remote.exchange(nullptr); request != nullptr;) {
      Request* older = std::exchange(request->next, oldest);
      oldest = std::exchange(request, older);
    }
    while (oldest != nullptr) finished.push(*std::exchange(oldest, oldest->next));
  }

  os::Epoll epoll;  // The bell and the ring.
  os::EventFd bell;
  std::unique_ptr<Ring> ring;
  RequestList finished;
  std::size_t in_flight = 0;
  bool armed = false;

  alignas(kFalseSharingBytes) std::atomic<Request*> remote{nullptr};  // A stack.
  std::atomic<bool> wants_bell{false};
  std::atomic<unsigned> remote_callers{0};
};

Result<std::unique_ptr<IoChannel>> IoChannel::create() {
  auto epoll = os::Epoll::create();
  FARBLOCK_TRY(epoll);
  auto bell = os::EventFd::create();
  FARBLOCK_TRY(bell);
  auto state = std::make_unique<State>(std::move(*epoll), std::move(*bell));
  FARBLOCK_TRY(state->epoll.add(state->bell.fd(), EPOLLIN, nullptr));
  if (auto ring = Ring::create()) {
    state->ring = std::move(*ring);
    FARBLOCK_TRY(state->epoll.add(state->ring->fd(), EPOLLIN, nullptr));
  }
  return std::unique_ptr<IoChannel>(new IoChannel(std::move(state)));
}

IoChannel::IoChannel(std::unique_ptr<State> state) : state_(std::move(state)) {}

IoChannel::~IoChannel() {
  std::array<Request*, 64> dropped;
  while (in_flight() != 0) {
    if (poll(dropped).empty() && arm()) os::wait_readable(fd(), std::chrono::seconds(1));
  }
  while (state_->remote_callers.load() != 0) std::this_thread::yield();
}

void IoChannel::start(Volume& volume, Request& request) {
  ++state_->in_flight;
  request.volume = &volume;
  request.queue = this;
  const Errc verdict = check(volume, request);
  if (verdict != Errc::kOk ||
      (request.length_bytes == 0 && request.operation != block::Op::kFlush)) {
    finish(request, verdict);
  } else {
    volume.execute(request);
  }
}

void IoChannel::submit() {
  if (state_->ring) state_->ring->submit();
}

std::span<Request*> IoChannel::poll(std::span<Request*> out) {
  State& state = *state_;
  if (std::exchange(state.armed, false)) {
    state.wants_bell = false;
    state.bell.clear();
  }
  if (state.in_flight == 0) return {};
  if (state.ring) {
    state.ring->submit();
    state.ring->reap();
  }
  state.take_remote();
  std::size_t count = 0;
  while (count < out.size() && !state.finished.empty()) out[count++] = &state.finished.pop();
  state.in_flight -= count;
  return out.first(count);
}

bool IoChannel::arm() {
  State& state = *state_;
  state.armed = true;
  state.wants_bell = true;
  return state.remote.load() == nullptr && state.finished.empty() &&
         !(state.ring && state.ring->has_work());
}

int IoChannel::fd() const { return state_->epoll.fd(); }

std::size_t IoChannel::in_flight() const { return state_->in_flight; }

void IoChannel::finish(Request& request, Errc result) {
  request.result = result;
  state_->finished.push(request);
  if (state_->armed) state_->wake();
}

void IoChannel::finish_remotely(Request& request, Errc result) {
  State& state = *state_;
  // Once the request is on the stack, only this count keeps the queue from being destroyed.
  ++state.remote_callers;
  request.result = result;
  request.next = state.remote.load(std::memory_order_relaxed);
  while (!state.remote.compare_exchange_weak(request.next, &request)) {
  }
  state.wake();
  --state.remote_callers;
}

Ring* IoChannel::ring() const { return state_->ring.get(); }

}  // namespace farblock::volume
