#include "initiator/recovery/session_state.h"

#include <algorithm>

#include "os/error.h"

namespace farblock::initiator {

SessionStatus SessionState::status() const {
  const std::lock_guard lock(mutex_);
  SessionStatus status = status_;
  if (path_.ended != Errc::kOk) {
    status.ended = true;
    status.connected = status.holds_claim = false;
    status.problem = cause_.message;
  }
  return status;
}

void SessionState::set_status(SessionStatus status) {
  const std::lock_guard lock(mutex_);
  status_ = std::move(status);
}

void SessionState::grow(std::uint64_t size_bytes) {
  const std::lock_guard lock(mutex_);
  volume_.size_bytes = size_bytes;
}

void SessionState::notify(std::unique_lock<std::mutex>& lock) {
  lock.unlock();
  ++path_version_;
  ++change_count_;
  changed_.notify_all();
  const std::lock_guard queues_lock(queues_mutex_);
  for (QueueObserver* queue : queues_) queue->wake();
}

void SessionState::publish(ActivePath path, const protocol::VolumeDescriptor& volume) {
  std::unique_lock lock(mutex_);
  if (path_.ended != Errc::kOk) return;
  path_ = std::move(path);
  volume_ = volume;
  timed_out_ = false;
  notify(lock);
}

void SessionState::unpublish(Error cause) {
  std::unique_lock lock(mutex_);
  if (path_.ended != Errc::kOk) return;
  cause_ = std::move(cause);
  if (std::exchange(path_.session, 0) != 0) notify(lock);
}

void SessionState::fail_session(std::uint64_t session, Error cause) {
  std::unique_lock lock(mutex_);
  const bool is_current = path_.session == session;
  if (is_current) {
    path_.session = 0;
    cause_ = std::move(cause);
  }
  // Even if another thread came first: no queue may use the session once this call has returned.
  notify(lock);
  if (is_current) wake_control_();
}

void SessionState::end(Error cause) {
  std::unique_lock lock(mutex_);
  if (path_.ended != Errc::kOk) return;
  if (cause.code == Errc::kOk) cause.code = Errc::kCancelled;
  path_.session = 0;
  path_.ended = cause.code;
  cause_ = std::move(cause);
  notify(lock);
  wake_control_();
}

void SessionState::log_timeouts(std::size_t count, const DiskOptions& options) {
  if (timed_out_.exchange(true)) return;
  log(options.log, LogLevel::kError, "{} {} timed out after {:g} s: {}", count,
      count == 1 ? "request" : "requests", in_seconds(options.io_timeout), cause().message);
}

void SessionState::tick(TimePoint now) {
  const TimePoint previous = time_.exchange(now);
  ++change_count_;
  const std::lock_guard lock(queues_mutex_);
  for (QueueObserver* queue : queues_) {
    if (queue->sleeps_through(previous)) queue->wake();
  }
}

template <typename Done>
Result<> SessionState::wait(std::unique_lock<std::mutex>& lock, Duration timeout, Done done) const {
  const auto over = [&] { return path_.ended != Errc::kOk || done(); };
  // A wait whose time is already up would still sleep, for the thread's timer slack.
  if (timeout > Duration::zero()) changed_.wait_until(lock, after(os::now(), timeout), over);
  if (path_.ended != Errc::kOk) return fail(cause_);
  if (done()) return {};
  return fail(Errc::kTimedOut, "gave up after {:g} s: {}", in_seconds(timeout), cause_.message);
}

Result<> SessionState::await_path(Duration timeout) const {
  std::unique_lock lock(mutex_);
  return wait(lock, timeout, [this] { return path_.session != 0; });
}

Result<> SessionState::await_claim(ClaimRequestId request, Duration timeout) const {
  std::unique_lock lock(mutex_);
  FARBLOCK_TRY(wait(lock, timeout, [&] { return answered_claim_ >= request; }));
  if (answered_claim_ == request) return claim_outcome_;
  return fail(Errc::kCancelled, "a later claim or release came first");
}

void SessionState::answer_claim(ClaimRequestId request, Result<> outcome) {
  const std::lock_guard lock(mutex_);
  answered_claim_ = request;
  claim_outcome_ = std::move(outcome);
  changed_.notify_all();
}

std::uint64_t SessionState::request_mark() {
  std::unique_lock lock(mutex_);
  const std::uint64_t request = ++requested_mark_;
  lock.unlock();
  wake_control_();
  return request;
}

Result<block::WriteMark> SessionState::await_mark(std::uint64_t request, Duration timeout) const {
  std::unique_lock lock(mutex_);
  FARBLOCK_TRY(wait(lock, timeout, [&] { return answered_mark_ >= request; }));
  return mark_;
}

std::optional<std::uint64_t> SessionState::pending_mark() const {
  const std::lock_guard lock(mutex_);
  return requested_mark_ > answered_mark_ ? std::optional(requested_mark_) : std::nullopt;
}

void SessionState::answer_mark(std::uint64_t request, const block::WriteMark& mark) {
  const std::lock_guard lock(mutex_);
  answered_mark_ = request;
  mark_ = mark;
  changed_.notify_all();
}

Result<block::ExtentMap> SessionState::await_extents(block::Extent range, Duration timeout) {
  const auto query = std::make_shared<ExtentQuery>(ExtentQuery{range});
  std::unique_lock lock(mutex_);
  extent_queries_.push_back(query);
  lock.unlock();
  wake_control_();
  lock.lock();
  const Result<> waited = wait(lock, timeout, [&] { return query->answer.has_value(); });
  std::erase(extent_queries_, query);
  if (query->answer) return std::move(*query->answer);
  if (path_.session == 0) return fail(waited.error());
  return fail(Errc::kTimedOut, "the target did not answer within {:g} s", in_seconds(timeout));
}

std::shared_ptr<ExtentQuery> SessionState::next_extent_query() const {
  const std::lock_guard lock(mutex_);
  const auto open = std::ranges::find_if(extent_queries_, [](auto& each) { return !each->answer; });
  return open == extent_queries_.end() ? nullptr : *open;
}

void SessionState::answer(ExtentQuery& query, Result<block::ExtentMap> map) {
  const std::lock_guard lock(mutex_);
  query.answer = std::move(map);
  changed_.notify_all();
}

bool SessionState::add(QueueObserver& queue, std::size_t limit) {
  const std::lock_guard lock(queues_mutex_);
  if (queues_.size() >= limit) return false;
  queues_.push_back(&queue);
  return true;
}

void SessionState::remove(QueueObserver& queue) {
  const std::lock_guard lock(queues_mutex_);
  std::erase(queues_, &queue);
}

void SessionState::poll_for_deregistration() const {
  const std::lock_guard lock(queues_mutex_);
  for (QueueObserver* queue : queues_) queue->poll_for_deregistration();
}

}  // namespace farblock::initiator
