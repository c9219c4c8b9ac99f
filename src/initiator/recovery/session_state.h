// What a session's control thread and its queues tell each other.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "initiator/recovery/flush_tracker.h"
#include "os/bytes.h"
#include "os/clock.h"
#include "protocol/native/control.h"

namespace farblock::initiator {

/// How queues reach the volume at present.
struct Route {
  std::uint64_t session = 0;  ///< 0: they cannot.
  std::string target;
  CacheEpoch epoch{};
  bool shared = false;
  std::optional<Key> key;
  Errc ended = Errc::kOk;  ///< If not, there will never be a session again.
};

/// The part of a Route that can be copied without allocating.
struct Standing {
  std::uint64_t session = 0;
  Errc ended = Errc::kOk;
};

/// Numbers the wishes for a new kind of attach: the first one, then each claim and release.
enum class ClaimRequestId : std::uint64_t {};

/// A queue, as other threads may use it. No call blocks.
class Watcher {
 public:
  /// Wakes its owner.
  virtual void wake() = 0;
  /// Whether it sleeps with requests pending, and has not seen the time `tick`.
  [[nodiscard]] virtual bool sleeps_through(TimePoint tick) const = 0;
  /// Polls its fabric worker in its owner's place, on a provider where withdrawing needs that.
  virtual void help_withdraw() = 0;

 protected:
  ~Watcher() = default;
};

/// Thread: any. A queue takes no lock unless route_version() has changed.
class SessionState {
 public:
  /// `wake_control` wakes the control thread.
  explicit SessionState(std::function<void()> wake_control)
      : wake_control_(std::move(wake_control)) {}

  /// Changes whenever route_version() or time() does.
  [[nodiscard]] std::uint64_t news() const { return news_.load(std::memory_order_acquire); }
  [[nodiscard]] std::uint64_t route_version() const { return route_version_.load(); }
  /// The queues' only clock: the last tick().
  [[nodiscard]] TimePoint time() const { return time_.load(); }

  [[nodiscard]] Route route() const;
  [[nodiscard]] Standing standing() const;
  /// Of the last attach; zeros before the first.
  [[nodiscard]] protocol::VolumeDescriptor facts() const;
  /// Why the session has ended, or else why the target was last lost or could not be reached.
  [[nodiscard]] Error cause() const;
  [[nodiscard]] SessionStatus status() const;

  void publish(Route route, const protocol::VolumeDescriptor& facts);
  void grow(std::uint64_t size_bytes);
  void set_status(SessionStatus status);
  /// True for one caller between two publish(), so that an outage's timeouts are logged once.
  bool first_to_time_out() { return !timed_out_.exchange(true); }
  /// Stops all use of `session`, if it is the present one.
  void lose(std::uint64_t session, Error cause);
  /// Stops all use of the present session, if there is one.
  void retract(Error cause);
  /// The first cause stays.
  void end(Error cause);
  void tick(TimePoint now);

  void settle(ClaimRequestId intent, Result<> outcome);
  /// Blocks until `intent` is settled, or with none until there is a route.
  /// Errors: kTimedOut; why the session has ended; the intent's own.
  Result<> wait(std::optional<ClaimRequestId> intent, Duration timeout) const;

  /// Has the control thread ask for a mark. The result numbers this call.
  std::uint64_t want_mark();
  /// Blocks until there is a mark that was asked for after that call.
  /// Errors: kTimedOut; why the session has ended.
  Result<block::WriteMark> await_mark(std::uint64_t number, Duration timeout) const;
  /// How many callers have wanted a mark so far, if one of them still waits.
  [[nodiscard]] std::optional<std::uint64_t> marks_wanted() const;
  /// For the first `wanted` callers.
  void give_mark(std::uint64_t wanted, const block::WriteMark& mark);

  /// False, and nothing is added, if there are `limit` watchers already.
  bool add(Watcher& watcher, std::size_t limit);
  void remove(Watcher& watcher);
  void help_withdraw() const;

 private:
  void announce();

  alignas(kFalseSharingBytes) std::atomic<std::uint64_t> news_{1};
  std::atomic<std::uint64_t> route_version_{1};
  std::atomic<TimePoint> time_{};

  alignas(kFalseSharingBytes) mutable std::mutex mutex_;
  mutable std::condition_variable changed_;
  Route route_;
  protocol::VolumeDescriptor facts_{};
  Error cause_{Errc::kTimedOut, "the target has not answered yet"};
  SessionStatus status_;
  std::atomic<bool> timed_out_{false};
  ClaimRequestId settled_{};
  Result<> outcome_;
  std::uint64_t marks_wanted_ = 0;
  std::uint64_t marks_given_ = 0;
  block::WriteMark mark_;
  const std::function<void()> wake_control_;

  // Recursive, because a watcher that is helped along may lose its session. Taken before mutex_.
  mutable std::recursive_mutex watchers_mutex_;
  std::vector<Watcher*> watchers_;
};

}  // namespace farblock::initiator
