// A volume's limits, which all its queues share, on every worker.
#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>

#include "block/limits.h"
#include "export/limit/token_bucket.h"
#include "volume/volume.h"

namespace farblock::exports {

/// A request counts as one operation, and a read or a write also with its bytes. Thread: any. The
/// calls take a short lock, which a volume with no limits never needs.
class Limiter {
 public:
  /// The requests of one queue that wait, in their order. Thread: the queue's.
  class Line {
   public:
    [[nodiscard]] bool empty() const { return requests_.empty(); }
    [[nodiscard]] const volume::Request& front() const { return requests_.front(); }
    /// When to call release(), unless it is empty. That also notices a change of the limits.
    [[nodiscard]] TimePoint due() const { return due_; }

   private:
    friend Limiter;

    volume::RequestList requests_;
    double count_ = 0;
    double total_bytes_ = 0;
    TimePoint due_;
    // Guarded by the limiter's lock.
    TokenBucket::Account operations_;
    TokenBucket::Account bytes_;
  };

  void set(block::Limits limits, TimePoint now = os::now());
  [[nodiscard]] block::Limits limits() const;
  [[nodiscard]] bool has_limits() const { return has_limits_.load(std::memory_order_relaxed); }
  /// How many requests have had to wait.
  [[nodiscard]] std::uint64_t delayed() const { return delayed_.load(std::memory_order_relaxed); }

  /// Returns true if the request may start now. Otherwise it joins the line.
  bool admits(Line& line, volume::Request& request, TimePoint now);
  /// Takes the requests that may start now out of the line.
  volume::RequestList release(Line& line, TimePoint now);
  /// Takes all its requests out, whatever the limits. A line must be empty when it is destroyed.
  volume::RequestList release_all(Line& line);

 private:
  void refill(TimePoint now);
  void update_accounts(Line& line);

  std::atomic<bool> has_limits_{false};
  mutable std::mutex mutex_;
  block::Limits limits_;
  TokenBucket operations_;
  TokenBucket bytes_;
  std::atomic<std::uint64_t> delayed_{0};
};

}  // namespace farblock::exports
