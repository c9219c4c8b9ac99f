#include "export/limit/token_bucket.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace farblock::exports {
namespace {

TimePoint round_down(TimePoint time, Duration step) {
  return time - time.time_since_epoch() % step;
}

}  // namespace

double TokenBucket::capacity() const { return std::max(1.0, rate_ * in_seconds(kBurst)); }

void TokenBucket::set_rate(std::uint64_t per_second, TimePoint now) {
  const auto rate = static_cast<double>(per_second);
  if (rate == rate_) return;
  refill(now);
  const bool was_unlimited = rate_ == 0;
  rate_ = rate;
  spare_ = was_unlimited ? capacity() : std::min(spare_, capacity());
  // What was collected at a high rate must not outlast it.
  for (Account* account : waiting_) account->credit = std::min(account->credit, capacity());
}

void TokenBucket::refill(TimePoint now) {
  if (now < refilled_at_ + kStep) return;
  const TimePoint step = round_down(now, kStep);
  spare_ += rate_ * in_seconds(step - refilled_at_);
  refilled_at_ = step;
  share_out();
  spare_ = std::min(spare_, capacity());
}

// Those that need least come first, and leave the rest of their share to the others.
void TokenBucket::share_out() {
  const auto need = [](const Account* account) { return account->wanted - account->credit; };
  std::ranges::sort(waiting_, {}, need);
  auto left = static_cast<double>(waiting_.size());
  for (Account* account : waiting_) {
    const double given = std::clamp(need(account), 0.0, spare_ / left--);
    // Assigning avoids a rounding error that would leave the request just short.
    account->credit = given == need(account) ? account->wanted : account->credit + given;
    spare_ -= given;
  }
}

void TokenBucket::wait(Account& account, double next, double total) {
  if (total == 0) return leave(account);
  if (account.wanted == 0) waiting_.push_back(&account);
  account.wanted = std::min(total, next + capacity());
}

TimePoint TokenBucket::due(const Account& account, double cost) const {
  const TimePoint soonest = refilled_at_ + kStep;
  if (covers(account, cost)) return soonest;
  const double missing = (cost - account.credit) * static_cast<double>(waiting_.size()) - spare_;
  const double steps = std::clamp(std::ceil(missing / rate_ / in_seconds(kStep)), 1.0,
                                  static_cast<double>(kBurst / kStep));
  return std::min(refilled_at_ + static_cast<std::int64_t>(steps) * kStep,
                  round_down(refilled_at_, kBurst) + kBurst);
}

void TokenBucket::leave(Account& account) {
  if (account.wanted != 0) std::erase(waiting_, &account);
  spare_ = std::min(spare_ + std::exchange(account, {}).credit, capacity());
}

}  // namespace farblock::exports
