#include "target/pool/pool_refresher.h"

#include <algorithm>

#include "os/error.h"
#include "os/thread/thread.h"

namespace farblock::target {
namespace {

// The subject of a reading is a volume's name, or one of these, which no volume can have.
constexpr const char* kAllVolumes = "/all";
constexpr const char* kPoolSpace = "/space";
// Further names are left to a scan.
constexpr std::size_t kMaxReadings = 16;
constexpr Duration kLeastBetweenScans = std::chrono::seconds(10);
constexpr int kRestForEachScan = 100;

Failure no_answer_yet() { return fail(Errc::kTimedOut, "the pool's storage has not answered yet"); }

}  // namespace

void PoolRefresher::scan(Duration patience, Done done) {
  request(kAllVolumes, patience, std::move(done));
}

void PoolRefresher::look_up(const std::string& name, Duration patience, Done done) {
  request(name, patience, std::move(done));
}

void PoolRefresher::measure(Duration patience, Done done) {
  request(kPoolSpace, patience, std::move(done));
}

Duration PoolRefresher::longest_reading() const {
  const std::lock_guard lock(mutex_);
  const TimePoint now = os::now();
  Duration longest{};
  for (const auto& [subject, reading] : readings_) longest = std::max(longest, now - reading.began);
  return longest;
}

bool PoolRefresher::is_scan_due() const {
  const std::lock_guard lock(mutex_);
  return !readings_.contains(kAllVolumes) && os::now() >= scan_due_;
}

void PoolRefresher::request(std::string subject, Duration patience, Done done) {
  const std::lock_guard lock(mutex_);
  if (readings_.size() >= kMaxReadings && subject != kPoolSpace && !readings_.contains(subject)) {
    subject = kAllVolumes;
  }
  const auto self = shared_from_this();
  const TimePoint now = os::now();
  const auto [at, is_new] = readings_.try_emplace(subject, Reading{now});
  if (is_new) {
    if (Result<> started = os::run_in_background([self, subject] { self->read(subject); });
        !started) {
      readings_.erase(at);
      return done(std::move(started));
    }
  }
  Reading& reading = at->second;
  reading.again = true;
  if (now - reading.began > patience) return done(no_answer_yet());
  reading.next.push_back({after(now, patience), std::move(done)});
  changed_.notify_all();
  if (is_expiring_) return;
  is_expiring_ = os::run_in_background([self] { self->expire_waiters(); }).has_value();
}

void PoolRefresher::read(const std::string& subject) {
  std::unique_lock lock(mutex_);
  Reading& reading = readings_.at(subject);
  while (std::exchange(reading.again, false)) {
    reading.began = os::now();
    reading.waiting = std::exchange(reading.next, {});
    lock.unlock();
    Result<> outcome;
    if (subject == kAllVolumes) {
      outcome = catalog_->scan();
    } else if (subject == kPoolSpace) {
      outcome = catalog_->measure();
    } else if (const auto found = catalog_->look_up(subject); !found) {
      outcome = fail(found.error());
    }
    lock.lock();
    if (const TimePoint now = os::now(); subject == kAllVolumes) {
      scan_due_ = now + std::max(kLeastBetweenScans, (now - reading.began) * kRestForEachScan);
    }
    for (const Waiter& waiter : std::exchange(reading.waiting, {})) waiter.done(outcome);
  }
  readings_.erase(subject);
  changed_.notify_all();
}

// Runs only while somebody waits, so an idle target has no timer.
void PoolRefresher::expire_waiters() {
  std::unique_lock lock(mutex_);
  while (true) {
    const TimePoint now = os::now();
    TimePoint due = TimePoint::max();
    const auto expire = [&](const Waiter& waiter) {
      if (waiter.deadline <= now) waiter.done(no_answer_yet());
      if (waiter.deadline > now) due = std::min(due, waiter.deadline);
      return waiter.deadline <= now;
    };
    for (auto& [subject, reading] : readings_) {
      reading.waiting.remove_if(expire);
      reading.next.remove_if(expire);
    }
    if (due == TimePoint::max()) break;
    changed_.wait_until(lock, due);
  }
  is_expiring_ = false;
}

}  // namespace farblock::target
