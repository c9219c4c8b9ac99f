// The state that a session's control thread shares with its queues and its blocked callers.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "block/extents.h"
#include "farblock/disk.h"
#include "initiator/recovery/flush_tracker.h"
#include "os/bytes.h"
#include "os/clock.h"
#include "protocol/native/control.h"

namespace farblock::initiator {

struct PathStatus {
  std::uint64_t session = 0;  ///< The target's id for the present attach; 0 if there is none.
  Errc ended = Errc::kOk;     ///< Any other value: the session has ended, and will not reattach.
};

/// What a queue needs in order to connect. Unlike a PathStatus, copying it allocates.
struct ActivePath : PathStatus {
  std::string target;
  CacheEpoch epoch{};
  bool shared = false;
  std::optional<Key> key;
};

/// Identifies a request to take or release the claim. Later requests have higher values.
enum class ClaimRequestId : std::uint64_t {};

/// A caller's question for the extents of a range.
struct ExtentQuery {
  const block::Extent range;
  std::optional<Result<block::ExtentMap>> answer;  ///< Only SessionState uses it.
};

/// The calls that other threads may make on a queue. None of them blocks.
class QueueObserver {
 public:
  virtual void wake() = 0;
  /// Whether the queue sleeps with requests pending, and has not seen the time `tick`.
  [[nodiscard]] virtual bool sleeps_through(TimePoint tick) const = 0;
  /// Polls the queue's fabric worker, if its provider cannot deregister memory otherwise.
  virtual void poll_for_deregistration() = 0;

 protected:
  ~QueueObserver() = default;
};

/// Thread: any. A queue takes no lock unless path_version() has changed.
class SessionState {
 public:
  explicit SessionState(std::function<void()> wake_control)
      : wake_control_(std::move(wake_control)) {}

  /// Rises whenever path_version() or time() changes, so that a queue checks only one word.
  [[nodiscard]] std::uint64_t change_count() const {
    return change_count_.load(std::memory_order_acquire);
  }
  [[nodiscard]] std::uint64_t path_version() const { return path_version_.load(); }
  /// The last tick(), which is the queues' only clock.
  [[nodiscard]] TimePoint time() const { return time_.load(); }

  [[nodiscard]] ActivePath path() const { return locked_copy(path_); }
  [[nodiscard]] PathStatus path_status() const { return locked_copy<PathStatus>(path_); }
  /// All zeros before the first attach.
  [[nodiscard]] protocol::VolumeDescriptor volume() const { return locked_copy(volume_); }
  /// Why the session has ended, or else why the target was last lost or could not be reached.
  [[nodiscard]] Error cause() const { return locked_copy(cause_); }
  [[nodiscard]] SessionStatus status() const;

  /// Lets the queues connect, unless the session has ended.
  void publish(ActivePath path, const protocol::VolumeDescriptor& volume);
  /// Makes the queues disconnect until the next publish().
  void unpublish(Error cause);
  /// For a queue: unpublishes `session` if it is the present one. The control thread reattaches.
  void fail_session(std::uint64_t session, Error cause);
  /// Ends the session for good. Only the first call has an effect.
  void end(Error cause);
  void grow(std::uint64_t size_bytes);
  void set_status(SessionStatus status);
  void tick(TimePoint now);
  /// Logs that `count` requests timed out. Only the first call after each publish() does, so that
  /// an outage is logged once.
  void log_timeouts(std::size_t count, const DiskOptions& options);

  /// For a queue that has been told that requests wait for the volume's limits.
  void count_wait_notice() { ++wait_notices_; }
  [[nodiscard]] std::uint64_t wait_notices() const { return wait_notices_; }

  // The calls that wait fail with kTimedOut, or with the cause of the session's end.
  Result<> await_path(Duration timeout) const;
  /// Waits for answer_claim(), and returns its outcome; kCancelled if a later request came first.
  Result<> await_claim(ClaimRequestId request, Duration timeout) const;
  void answer_claim(ClaimRequestId request, Result<> outcome);

  /// Makes the control thread ask for a write mark. Returns the number of this request.
  std::uint64_t request_mark();
  /// Waits for a mark that the target was asked for after the request was made.
  Result<block::WriteMark> await_mark(std::uint64_t request, Duration timeout) const;
  /// The latest request, if it has no answer yet.
  [[nodiscard]] std::optional<std::uint64_t> pending_mark() const;
  /// Answers `request` and all earlier ones.
  void answer_mark(std::uint64_t request, const block::WriteMark& mark);

  /// Has the control thread ask for the extents, and waits for answer().
  Result<block::ExtentMap> await_extents(block::Extent range, Duration timeout);
  /// The oldest that has no answer and whose caller still waits, or null.
  [[nodiscard]] std::shared_ptr<ExtentQuery> next_extent_query() const;
  void answer(ExtentQuery& query, Result<block::ExtentMap> map);

  /// Returns false, and adds nothing, if there are `limit` queues already.
  bool add(QueueObserver& queue, std::size_t limit);
  void remove(QueueObserver& queue);
  void poll_for_deregistration() const;

 private:
  template <typename T>
  T locked_copy(const T& member) const {
    const std::lock_guard lock(mutex_);
    return member;
  }
  template <typename Done>
  Result<> wait(std::unique_lock<std::mutex>& lock, Duration timeout, Done done) const;
  /// Unlocks, and wakes everything that depends on the path.
  void notify(std::unique_lock<std::mutex>& lock);

  alignas(kFalseSharingBytes) std::atomic<std::uint64_t> change_count_{1};
  std::atomic<std::uint64_t> path_version_{1};
  std::atomic<TimePoint> time_{};

  alignas(kFalseSharingBytes) mutable std::mutex mutex_;
  mutable std::condition_variable changed_;
  ActivePath path_;
  protocol::VolumeDescriptor volume_{};
  Error cause_{Errc::kTimedOut, "the target has not answered yet"};
  SessionStatus status_;
  std::atomic<bool> timed_out_{false};
  std::atomic<std::uint64_t> wait_notices_{0};
  ClaimRequestId answered_claim_{};
  Result<> claim_outcome_;
  std::uint64_t requested_mark_ = 0;
  std::uint64_t answered_mark_ = 0;
  block::WriteMark mark_;
  std::deque<std::shared_ptr<ExtentQuery>> extent_queries_;
  const std::function<void()> wake_control_;

  // Taken before mutex_. It is recursive because a queue that is polled may call fail_session().
  mutable std::recursive_mutex queues_mutex_;
  std::vector<QueueObserver*> queues_;
};

}  // namespace farblock::initiator
