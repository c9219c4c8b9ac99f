#include "volume/rbd/pool_link.h"

#include <algorithm>
#include <utility>

#include "volume/rbd/background.h"

namespace farblock::volume {
namespace {

constexpr Duration kExtraTimeForChanges = std::chrono::seconds(15);
constexpr Duration kLookAtStepsEvery = std::chrono::milliseconds(100);
constexpr Duration kEndLinkWithin = std::chrono::seconds(1);
constexpr Duration kFirstTidyInterval = std::chrono::seconds(1);
constexpr Duration kLongestTidyInterval = std::chrono::seconds(16);
// Each of them blocks a thread until the cluster answers.
constexpr unsigned kMaxAbandonedCalls = 16;

}  // namespace

struct RbdPoolLink::Job {
  RbdCall call;
  std::optional<Result<>> outcome;
};

Result<> RbdPoolLink::run(Kind kind, Work<void> work) {
  const Duration timeout =
      spec_.open_timeout + (kind == Kind::kChange ? kExtraTimeForChanges : Duration());
  const auto job = std::make_shared<Job>();
  std::unique_lock lock(mutex_);
  if (abandoned_calls_ >= kMaxAbandonedCalls) return fail(rbd_timeout_error(timeout, connected_));
  FARBLOCK_TRY(os::run_in_background(
      [self = shared_from_this(), job, kind, work = std::move(work)]() mutable {
        Result<> outcome = self->run_here(kind, std::exchange(work, nullptr), job->call);
        const std::lock_guard finishing(self->mutex_);
        if (job->call.abandoned) --self->abandoned_calls_;
        job->outcome = std::move(outcome);
        self->changed_.notify_all();
      }));
  std::uint64_t steps = 0;
  for (TimePoint heard_at = os::now(); os::now() < after(heard_at, timeout);) {
    changed_.wait_for(lock, kLookAtStepsEvery);
    if (std::optional<Result<>>& outcome = job->outcome; outcome) return std::move(*outcome);
    if (std::exchange(steps, job->call.steps) != job->call.steps) heard_at = os::now();
  }
  job->call.abandoned = true;
  ++abandoned_calls_;
  return fail(rbd_timeout_error(timeout, connected_));
}

// A writer that takes over with force blocklists whoever has the lock, which can be this client.
Result<> RbdPoolLink::run_here(Kind kind, const Work<void>& work, RbdCall& call) {
  for (bool may_repeat = kind == Kind::kRead;; may_repeat = false) {
    const auto present = client();
    FARBLOCK_TRY(present);
    ++call.steps;
    Result<> outcome = work(**present, call);
    if (outcome || outcome.error().code != Errc::kDisconnected) return outcome;
    if (const std::lock_guard lock(mutex_); client_ == *present) client_.reset();
    if (!may_repeat) return fail(Errc::kIo, "{}; try again", outcome.error().message);
  }
}

Result<std::shared_ptr<RbdPoolClient>> RbdPoolLink::client() {
  const std::lock_guard connecting(connect_mutex_);
  {
    const std::lock_guard lock(mutex_);
    if (closed_) return fail(Errc::kCancelled, "the pool is closed");
    if (client_) return client_;
  }
  connected_ = false;
  auto opened = plugin_.open_pool(spec_, connected_);
  FARBLOCK_TRY(opened);
  const std::lock_guard lock(mutex_);
  if (!closed_) client_ = *opened;
  return *opened;
}

void RbdPoolLink::tidy_later(const std::string& id) {
  const std::lock_guard lock(mutex_);
  untidy_.insert(id);
  if (tidying_) return;
  tidying_ =
      os::run_in_background([self = shared_from_this()] { self->tidy_until_done(); }).has_value();
}

void RbdPoolLink::tidy_until_done() {
  std::unique_lock lock(mutex_);
  for (Duration interval = kFirstTidyInterval; !closed_;
       interval = std::min(2 * interval, kLongestTidyInterval)) {
    for (const std::string& id : std::exchange(untidy_, {})) {
      lock.unlock();
      std::string again;
      RbdCall unwatched;
      const Result<> tidied = run_here(
          Kind::kRead,
          [&](RbdPoolClient& pool, RbdCall& call) { return assign(again, pool.tidy(id, call)); },
          unwatched);
      lock.lock();
      if (!again.empty()) untidy_.insert(again);
      // The next scan finds it again.
      if (!tidied && tidied.error().code != Errc::kAccessDenied) {
        log(log_, LogLevel::kWarning,
            "cannot clean up the image with the id {} in Ceph's pool {}: {}", printable(id),
            spec_.pool, tidied.error().message);
      }
    }
    if (untidy_.empty()) break;
    changed_.wait_for(lock, interval, [this] { return closed_; });
  }
  tidying_ = false;
}

void RbdPoolLink::close() {
  std::unique_lock lock(mutex_);
  closed_ = true;
  log_ = {};
  changed_.notify_all();
  std::shared_ptr<RbdPoolClient> last = std::move(client_);
  lock.unlock();
  run_for_at_most(kEndLinkWithin, [last = std::move(last)]() mutable { last.reset(); });
}

}  // namespace farblock::volume
