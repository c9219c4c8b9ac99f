// A token bucket that shares its tokens equally among the queues that wait for them.
#pragma once

#include <cstdint>
#include <vector>

#include "os/clock.h"

namespace farblock::exports {

/// A waiting queue collects tokens in an account until they cover its next request. So a request
/// may be larger than the bucket, and delays other queues no more than many small ones would.
/// It reads no clock. Thread: one at a time.
class TokenBucket {
 public:
  /// An idle bucket holds the tokens of this long, and at least one.
  static constexpr Duration kBurst = std::chrono::milliseconds(100);
  /// Tokens arrive at whole multiples of this, so that waiting queues wake together.
  static constexpr Duration kStep = std::chrono::milliseconds(1);

  struct Account {
    double credit = 0;
    double wanted = 0;  ///< It collects no more than this. Zero unless it waits.
  };

  /// Zero means no limit: every cost is then covered.
  void set_rate(std::uint64_t per_second, TimePoint now);
  /// Adds the tokens up to `now`. Call it before the functions below.
  void refill(TimePoint now);

  // For a queue that does not wait.
  [[nodiscard]] bool has(double cost) const { return rate_ == 0 || spare_ >= cost; }
  void take(double cost) { spare_ -= rate_ == 0 ? 0 : cost; }

  // For one that does. The account must stay where it is until leave().
  /// `next` is the cost of its first request, and `total` that of all.
  void wait(Account& account, double next, double total);
  [[nodiscard]] bool covers(const Account& account, double cost) const {
    return rate_ == 0 || account.credit >= cost;
  }
  void spend(Account& account, double cost) const { account.credit -= rate_ == 0 ? 0 : cost; }
  /// When covers() will be true if the same queues go on waiting, but at most kBurst from now.
  [[nodiscard]] TimePoint due(const Account& account, double cost) const;
  /// Gives its credit back.
  void leave(Account& account);

 private:
  [[nodiscard]] double capacity() const;
  void share_out();

  double rate_ = 0;
  double spare_ = 0;
  TimePoint refilled_at_;
  std::vector<Account*> waiting_;
};

}  // namespace farblock::exports
