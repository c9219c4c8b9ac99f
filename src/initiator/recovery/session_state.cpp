// Publishing a session's route, and waking those who wait for it.
#include "initiator/recovery/session_state.h"

#include "os/error.h"

namespace farblock::initiator {
namespace {

// A wait whose time is already up would still sleep, for the thread's timer slack.
template <typename Condition>
bool wait_at_most(Duration timeout, std::condition_variable& changed,
                  std::unique_lock<std::mutex>& lock, Condition over) {
  if (timeout <= Duration::zero()) return over();
  return changed.wait_until(lock, after(os::now(), timeout), over);
}

}  // namespace

Route SessionState::route() const {
  const std::lock_guard lock(mutex_);
  return route_;
}

Standing SessionState::standing() const {
  const std::lock_guard lock(mutex_);
  return {route_.session, route_.ended};
}

protocol::VolumeDescriptor SessionState::facts() const {
  const std::lock_guard lock(mutex_);
  return facts_;
}

Error SessionState::cause() const {
  const std::lock_guard lock(mutex_);
  return cause_;
}

SessionStatus SessionState::status() const {
  const std::lock_guard lock(mutex_);
  SessionStatus status = status_;
  if (route_.ended != Errc::kOk) {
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
  facts_.size_bytes = size_bytes;
}

void SessionState::announce() {
  ++route_version_;
  ++news_;
  changed_.notify_all();
  const std::lock_guard lock(watchers_mutex_);
  for (Watcher* watcher : watchers_) watcher->wake();
}

void SessionState::publish(Route route, const protocol::VolumeDescriptor& facts) {
  {
    const std::lock_guard lock(mutex_);
    if (route_.ended != Errc::kOk) return;
    route_ = std::move(route);
    facts_ = facts;
    timed_out_ = false;
  }
  announce();
}

void SessionState::lose(std::uint64_t session, Error cause) {
  std::unique_lock lock(mutex_);
  const bool present = route_.session == session;
  if (present) {
    route_.session = 0;
    cause_ = std::move(cause);
  }
  lock.unlock();
  // Even if another thread came first: no queue may use the session once this call has returned.
  announce();
  if (present) wake_control_();
}

void SessionState::retract(Error cause) {
  {
    const std::lock_guard lock(mutex_);
    if (route_.ended != Errc::kOk) return;
    cause_ = std::move(cause);
    if (std::exchange(route_.session, 0) == 0) return;
  }
  announce();
}

void SessionState::end(Error cause) {
  {
    const std::lock_guard lock(mutex_);
    if (route_.ended != Errc::kOk) return;
    if (cause.code == Errc::kOk) cause.code = Errc::kCancelled;
    route_.session = 0;
    route_.ended = cause.code;
    cause_ = std::move(cause);
  }
  announce();
  wake_control_();
}

void SessionState::tick(TimePoint now) {
  const TimePoint previous = time_.exchange(now);
  ++news_;
  const std::lock_guard lock(watchers_mutex_);
  for (Watcher* watcher : watchers_) {
    if (watcher->sleeps_through(previous)) watcher->wake();
  }
}

void SessionState::settle(ClaimRequestId intent, Result<> outcome) {
  const std::lock_guard lock(mutex_);
  settled_ = intent;
  outcome_ = std::move(outcome);
  changed_.notify_all();
}

Result<> SessionState::wait(std::optional<ClaimRequestId> intent, Duration timeout) const {
  std::unique_lock lock(mutex_);
  const auto over = [&] {
    return route_.ended != Errc::kOk || (intent ? settled_ >= *intent : route_.session != 0);
  };
  if (!wait_at_most(timeout, changed_, lock, over)) {
    return fail(Errc::kTimedOut, "gave up after {:g} s: {}", in_seconds(timeout), cause_.message);
  }
  if (route_.ended != Errc::kOk) return fail(cause_);
  if (!intent) return {};
  if (settled_ > *intent) return fail(Errc::kCancelled, "a later claim or release came first");
  return outcome_;
}

std::uint64_t SessionState::want_mark() {
  std::unique_lock lock(mutex_);
  const std::uint64_t number = ++marks_wanted_;
  lock.unlock();
  wake_control_();
  return number;
}

Result<block::WriteMark> SessionState::await_mark(std::uint64_t number, Duration timeout) const {
  std::unique_lock lock(mutex_);
  const auto over = [&] { return route_.ended != Errc::kOk || marks_given_ >= number; };
  if (!wait_at_most(timeout, changed_, lock, over)) {
    return fail(Errc::kTimedOut, "gave up after {:g} s: {}", in_seconds(timeout), cause_.message);
  }
  if (route_.ended != Errc::kOk) return fail(cause_);
  return mark_;
}

std::optional<std::uint64_t> SessionState::marks_wanted() const {
  const std::lock_guard lock(mutex_);
  return marks_wanted_ > marks_given_ ? std::optional(marks_wanted_) : std::nullopt;
}

void SessionState::give_mark(std::uint64_t wanted, const block::WriteMark& mark) {
  const std::lock_guard lock(mutex_);
  marks_given_ = wanted;
  mark_ = mark;
  changed_.notify_all();
}

bool SessionState::add(Watcher& watcher, std::size_t limit) {
  const std::lock_guard lock(watchers_mutex_);
  if (watchers_.size() >= limit) return false;
  watchers_.push_back(&watcher);
  return true;
}

void SessionState::remove(Watcher& watcher) {
  const std::lock_guard lock(watchers_mutex_);
  std::erase(watchers_, &watcher);
}

void SessionState::help_withdraw() const {
  const std::lock_guard lock(watchers_mutex_);
  for (Watcher* watcher : watchers_) watcher->help_withdraw();
}

}  // namespace farblock::initiator
