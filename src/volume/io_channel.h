// One thread's way to start requests on any volume, and to collect their completions.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <vector>

#include "os/bytes.h"
#include "os/fd.h"
#include "volume/volume.h"

namespace farblock::volume {

class BlockingExecutor;
class Uring;

/// A slow volume delays only its own requests.
/// Thread: one, which need not be its creator. No call blocks but the destructor.
class IoChannel {
 public:
  static Result<std::unique_ptr<IoChannel>> create();
  /// Waits for the requests in flight, but does not call their `on_complete`.
  ~IoChannel();

  /// Never refuses: a request that cannot start yet waits. Requests complete in any order.
  /// Results: kOutOfRange, kReadOnly, kInvalidArgument (not whole blocks), kNoSpace, kIo;
  /// kDisconnected once another target has taken the volume over.
  void start(Volume& volume, Request& request);
  /// Hands the kernel what was started, in one system call at most. poll() does so too. Buffered
  /// reads and small buffered writes wait for poll(), so that has to follow.
  void submit();
  /// Calls `on_complete` of the requests that have completed, and returns whether there were any.
  /// Makes no system call when there is nothing to do.
  bool poll();

  /// As os::Poller::arm(): until the next poll(), a completion makes fd() readable. Returns false
  /// if poll() has work already.
  bool arm();
  [[nodiscard]] int fd() const { return epoll_.fd(); }
  /// The requests that were started, and whose `on_complete` has not been called.
  [[nodiscard]] std::size_t in_flight() const { return in_flight_; }

  /// Keeps the file of `fd` open until let_close(), or if the process dies first, until the kernel
  /// has ended all of the channel's I/O. So a socket's peer sees it close only when that I/O can
  /// touch no memory any more. Returns a handle for let_close(), or nothing if there is no room.
  std::optional<unsigned> keep_open(int fd);
  void let_close(unsigned handle);

  /// For volumes, on the channel's thread.
  void complete(Request& request, Errc result);
  /// For volumes, on any other thread.
  void post_completion(Request& request, Errc result);
  /// For an executor that has a request of this channel: calls its wake() at the next poll() or
  /// arm(), or sooner.
  void wake_after_batch(BlockingExecutor& executor);
  /// For volumes: the channel's io_uring, or null where the system forbids it.
  [[nodiscard]] Uring* uring() const { return ring_.get(); }

 private:
  template <typename State>
  friend class PerChannel;

  struct VolumeState {
    std::uint64_t owner = 0;  // A StateSlot's id.
    std::shared_ptr<void> state;
  };

  IoChannel(os::Epoll epoll, os::EventFd wakeup);
  RequestList take_completed();
  void wake();
  void wake_executor();

  os::Epoll epoll_;  // Watches `wakeup_` and `ring_`.
  os::EventFd wakeup_;
  std::unique_ptr<Uring> ring_;
  std::vector<VolumeState> volume_states_;  // By a StateSlot's index.
  RequestList completed_;
  BlockingExecutor* executor_to_wake_ = nullptr;
  std::size_t in_flight_ = 0;
  bool armed_ = false;

  alignas(kFalseSharingBytes) std::atomic<Request*> posted_{nullptr};  // A stack.
  std::atomic<bool> wants_wakeup_{false};
  std::atomic<unsigned> posting_threads_{0};
};

/// An index into every channel's table of states. Indexes are reused, and ids are not.
struct StateSlot {
  StateSlot();
  StateSlot(const StateSlot&) = delete;
  ~StateSlot();

  std::size_t index;
  std::uint64_t id;
};

/// A volume's member that gives it one State for each channel, so that workers share nothing. The
/// channel creates the State on first use and owns it. A State may outlive its volume.
template <typename State>
class PerChannel {
 public:
  /// Thread: the channel's.
  State& of(IoChannel& channel) const {
    auto& states = channel.volume_states_;
    if (slot_.index >= states.size() || states[slot_.index].owner != slot_.id) [[unlikely]] {
      if (slot_.index >= states.size()) states.resize(slot_.index + 1);
      states[slot_.index] = {slot_.id, std::make_shared<State>()};
    }
    return *static_cast<State*>(states[slot_.index].state.get());
  }

 private:
  const StateSlot slot_;
};

}  // namespace farblock::volume
