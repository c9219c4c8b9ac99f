// The requests of one queue: their slots, their deadlines, and their replay after a reconnect.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>

#include "initiator/backend.h"
#include "initiator/recovery/flush_tracker.h"
#include "os/clock.h"
#include "os/intrusive_list.h"

namespace farblock::initiator {

/// What every kind of queue keeps for a request. A queue derives its own slot from it.
struct RequestSlot {
  enum class State : std::uint8_t { kFree, kWaiting, kSent, kDone };

  RequestSlot* next = nullptr;
  RequestBuffers* buffers = nullptr;
  std::uint64_t tag = 0;
  TimePoint since;     ///< The first tick that saw the request; zero until then.
  FlushId flush_id{};  ///< Only for a flush.
  State state = State::kFree;
  Errc status = Errc::kOk;
};

/// After acquire(), the queue sends a request and marks it kSent, or calls defer() or complete().
/// The table reads no clock, and allocates only when it is made. Thread: the queue's.
template <typename Slot>
class RequestTable {
 public:
  /// `buffers` has `depth` entries. A `timeout` of zero means that no request expires.
  RequestTable(QueueBuffers& buffers, std::size_t depth, Duration timeout)
      : slots_(std::make_unique<Slot[]>(depth)), depth_(depth), timeout_(timeout) {
    for (std::size_t index = 0; index < depth; ++index) {
      slots_[index].buffers = &buffers[index];
      free_.push(slots_[index]);
    }
  }

  [[nodiscard]] std::span<Slot> slots() const { return {slots_.get(), depth_}; }
  [[nodiscard]] bool full() const { return free_.empty(); }
  [[nodiscard]] bool pending() const { return pending_ != 0; }
  [[nodiscard]] std::size_t pending_count() const { return pending_; }
  [[nodiscard]] bool has_waiting() const { return !waiting_.empty(); }
  [[nodiscard]] bool has_completions() const { return !done_.empty(); }

  /// The table must not be full.
  [[gnu::always_inline]] Slot& acquire(const IoRequest& request) {
    auto& slot = static_cast<Slot&>(free_.pop());
    ++pending_;
    slot.buffers->set(request.segments);
    slot.tag = request.tag;
    slot.since = {};
    return slot;
  }

  /// Keeps the request for send_waiting().
  void defer(RequestSlot& slot) {
    slot.state = RequestSlot::State::kWaiting;
    waiting_.push(slot);
  }

  /// Passes the waiting requests to `send` in order, until it returns false. True if it sent any.
  template <typename Send>
  bool send_waiting(Send send) {
    bool sent = false;
    for (; has_waiting() && send(static_cast<Slot&>(waiting_.front())); sent = true) waiting_.pop();
    return sent;
  }

  /// Call it only when nothing can touch the request's memory, and not for a waiting request.
  void complete(RequestSlot& slot, Errc status) {
    slot.buffers->clear();
    slot.state = RequestSlot::State::kDone;
    slot.status = status;
    --pending_;
    done_.push(slot);
  }

  /// How many of the oldest completions `accept` returns true for, one after the other.
  template <typename Accept>
  [[nodiscard]] std::size_t count_completions_while(Accept accept) const {
    std::size_t count = 0;
    const RequestSlot* slot = has_completions() ? &done_.front() : nullptr;
    for (; slot != nullptr && accept(static_cast<const Slot&>(*slot)); slot = slot->next) ++count;
    return count;
  }

  /// Fills the front of `out`, shows each slot to `on_taken` and frees it. Returns how many.
  template <typename OnTaken>
  [[gnu::always_inline]] std::size_t take_completions(std::span<IoCompletion> out,
                                                      OnTaken on_taken) {
    std::size_t count = 0;
    while (has_completions() && count != out.size()) {
      auto& slot = static_cast<Slot&>(done_.pop());
      out[count++] = {slot.tag, slot.status};
      slot.state = RequestSlot::State::kFree;
      on_taken(slot);
      free_.push_front(slot);
    }
    return count;
  }

  /// The last tick(). Thread: any.
  [[nodiscard]] TimePoint time() const { return time_.load(); }
  /// Advances the time, and starts the deadlines of the requests made since the last tick.
  void tick(TimePoint now) {
    time_.store(now);
    if (!pending()) return;
    for (Slot& slot : slots()) {
      if (slot.since == TimePoint()) slot.since = now;
    }
  }
  /// Every deadline starts again at the next tick.
  void restart_deadlines() {
    for (Slot& slot : slots()) slot.since = {};
  }
  [[nodiscard]] bool expired(const RequestSlot& slot) const {
    return timeout_.count() != 0 && slot.since != TimePoint() && time() - slot.since > timeout_;
  }

  /// Fails every waiting request with `error`, or if that is kOk, the expired ones with kTimedOut.
  /// Returns how many.
  std::size_t fail_waiting(Errc error) {
    const std::size_t before = pending_;
    for (auto list = std::exchange(waiting_, {}); RequestSlot* slot = list.try_pop();) {
      if (error == Errc::kOk && !expired(*slot)) {
        waiting_.push(*slot);
      } else {
        complete(*slot, error == Errc::kOk ? Errc::kTimedOut : error);
      }
    }
    return before - pending_;
  }

  /// After a connection has ended: defers each sent request for which `check` returns kOk, and
  /// fails the others with what it returns.
  template <typename Check>
  void replay_sent(Check check) {
    for (Slot& slot : slots()) {
      if (slot.state != RequestSlot::State::kSent) continue;
      const Errc error = check(slot);
      error == Errc::kOk ? defer(slot) : complete(slot, error);
    }
  }

  /// See QueueBackend::fail_inherited. Afterwards no other call may be made.
  std::size_t fail_inherited(std::span<IoCompletion> out) {
    std::size_t count = 0;
    for (Slot& slot : slots()) {
      if (count == out.size() || slot.state == RequestSlot::State::kFree) continue;
      slot.state = RequestSlot::State::kFree;
      out[count++] = {slot.tag, Errc::kDisconnected};
    }
    return count;
  }

 private:
  const std::unique_ptr<Slot[]> slots_;
  const std::size_t depth_;
  os::IntrusiveFifo<RequestSlot> free_;
  os::IntrusiveFifo<RequestSlot> waiting_;
  os::IntrusiveFifo<RequestSlot> done_;
  std::size_t pending_ = 0;
  const Duration timeout_;
  std::atomic<TimePoint> time_{};
};

}  // namespace farblock::initiator
