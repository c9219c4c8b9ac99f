// Counts a target's connections against their limits, and those that it has turned away.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "target/status.h"
#include "target/target.h"

namespace farblock::target {

/// Thread: any.
class ConnectionLimiter {
 public:
  /// One connection's place, until it is destroyed. The limiter must outlive it.
  class Slot {
   public:
    Slot(ConnectionLimiter& limiter, std::string key_name)
        : limiter_(&limiter), key_name_(std::move(key_name)) {}
    Slot(Slot&& other) noexcept
        : limiter_(std::exchange(other.limiter_, nullptr)), key_name_(std::move(other.key_name_)) {}
    ~Slot();

   private:
    ConnectionLimiter* limiter_;
    std::string key_name_;
  };

  explicit ConnectionLimiter(const ConnectionLimits& limits) : limits_(limits) {}

  /// Errors: kNoResources.
  Result<Slot> acquire(const std::string& key_name);
  /// Whether each key is held to its share.
  void divide_among_keys(bool divided);
  void count_refusal(Errc cause);
  void add_to(Status& status) const;

 private:
  const ConnectionLimits limits_;
  mutable std::mutex mutex_;
  bool divided_ = false;
  std::uint32_t connections_ = 0;
  std::map<std::string, std::uint32_t> of_key_;
  decltype(Status::refusals) refusals_{};
};

}  // namespace farblock::target
