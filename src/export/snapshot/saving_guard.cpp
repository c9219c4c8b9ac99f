#include "export/snapshot/saving_guard.h"

#include "os/error.h"
#include "os/text/units.h"

namespace farblock::exports::snapshots {
namespace {

// Further changes ask again after each wake().
constexpr std::size_t kMaxDemands = 512;
// Clients give a request 30 s by default.
constexpr std::chrono::seconds kLongestWait{20};
constexpr Duration kTellProgressEvery = std::chrono::milliseconds(150);

}  // namespace

SavingGuard::SavingGuard(ExportedVolume& source, std::uint64_t size_bytes, std::uint64_t unit_bytes,
                         CopyFile& file)
    : source_(source),
      size_bytes_(size_bytes),
      unit_bytes_(unit_bytes),
      file_(file),
      saved_(size_bytes, unit_bytes) {
  demands_.reserve(kMaxDemands);
}

bool SavingGuard::admits(std::uint64_t offset_bytes, std::uint64_t length_bytes) {
  const Range units{round_down(offset_bytes, unit_bytes_),
                    std::min(round_up(offset_bytes + length_bytes, unit_bytes_), size_bytes_)};
  std::unique_lock lock(mutex_);
  if (ended()) return true;
  if (saved_.first_absent(units).empty()) return true;
  save_without_waiting(units);
  if (saved_.first_absent(units).empty()) return true;
  if (demands_.size() < kMaxDemands &&
      std::ranges::find(demands_, units, &Demand::units) == demands_.end()) {
    demands_.push_back({units, units, os::coarse_now()});
    lock.unlock();
    demanded_.notify_one();
  }
  return false;
}

void SavingGuard::abandon(Error why) {
  const std::lock_guard lock(mutex_);
  fail_locked(std::move(why));
}

void SavingGuard::fail_locked(Error why) {
  if (ended()) return;
  // Whatever goes wrong with an emptied file has that cause.
  const Result<> intact = file_.check_intact();
  if (!intact) why = intact.error();
  failure_ = std::move(why);
  demanded_.notify_all();
  on_ended();
  source_.write_gate.wake();
}

Result<> SavingGuard::outcome() const {
  const std::lock_guard lock(mutex_);
  return failure_ ? fail(*failure_) : file_.check_intact();
}

Result<> SavingGuard::conclude() {
  std::unique_lock lock(mutex_);
  if (failure_) {
    lock.unlock();
    file_.give_up();
    lock.lock();
  }
  concluded_ = true;
  demanded_.notify_all();
  on_ended();
  source_.write_gate.wake();
  return failure_ ? fail(*failure_) : Result<>();
}

std::vector<SavingGuard::Demand> SavingGuard::demands() {
  bool advanced = false;
  for (Demand& demand : demands_) {
    const std::uint64_t begin = saved_.first_absent(demand.rest).begin;
    advanced |= std::exchange(demand.rest.begin, begin) != begin;
  }
  const std::size_t served =
      std::erase_if(demands_, [](const Demand& demand) { return demand.rest.empty(); });
  // Whoever saved them may not have known that a change was waiting.
  if (served != 0) source_.write_gate.wake();
  if (demands_.empty()) return {};
  const TimePoint now = os::coarse_now();
  if (advanced && now - std::max(demands_.front().since, progress_told_at_) > kTellProgressEvery) {
    progress_told_at_ = now;
    source_.write_gate.tell_progress();
  }
  if (now - demands_.front().since > kLongestWait) {
    fail_locked(make_error(Errc::kIo,
                           "a change of {} had waited {} s for the old blocks to be saved, and was "
                           "let through; try again",
                           format_size(demands_.front().units.size()), kLongestWait.count()));
  }
  return demands_;
}

}  // namespace farblock::exports::snapshots
