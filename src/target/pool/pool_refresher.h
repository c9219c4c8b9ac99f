// Reads a pool's storage on other threads for those who must not block, and bounds their wait.
#pragma once

#include <condition_variable>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "os/clock.h"
#include "target/pool/pool_catalog.h"

namespace farblock::target {

/// Those who ask for the same thing share one reading, which begins after they have asked. So
/// however many ask, and even if the storage hangs, only a few threads are used.
/// Thread: any. No call blocks. Own it with a std::shared_ptr.
class PoolRefresher : public std::enable_shared_from_this<PoolRefresher> {
 public:
  /// Called once, on any thread, perhaps before the request returns. It must not call this object.
  /// Errors: the storage's; kTimedOut, while the reading goes on.
  using Done = std::function<void(Result<>)>;

  explicit PoolRefresher(std::shared_ptr<PoolCatalog> catalog) : catalog_(std::move(catalog)) {}

  // Nobody waits for a reading that has taken more than `patience` already.
  void scan(Duration patience, Done done);
  /// The name must be valid.
  void look_up(const std::string& name, Duration patience, Done done);
  void measure(Duration patience, Done done);

  /// How long the oldest reading has been running.
  [[nodiscard]] Duration longest_reading() const;
  /// Whether the last scan is so long ago that another would cost little in comparison.
  [[nodiscard]] bool is_scan_due() const;

 private:
  struct Waiter {
    TimePoint deadline;
    Done done;
  };
  struct Reading {
    TimePoint began;
    std::list<Waiter> waiting;
    std::list<Waiter> next;  // They came after it began.
    bool again = false;
  };

  void request(std::string subject, Duration patience, Done done);
  void read(const std::string& subject);
  void expire_waiters();

  const std::shared_ptr<PoolCatalog> catalog_;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::string, Reading> readings_;
  bool is_expiring_ = false;
  TimePoint scan_due_{};
};

}  // namespace farblock::target
