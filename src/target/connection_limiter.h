// Counts a target's connections against their limits, and the refusals of all kinds.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "target/target.h"

namespace farblock::target {

/// Thread: any.
class ConnectionLimiter {
 public:
  /// Counts one connection until it is destroyed. The limiter must outlive it.
  using Slot = std::shared_ptr<void>;

  explicit ConnectionLimiter(const ConnectionLimits& limits) : limits_(limits) {}

  /// Errors: kNoResources.
  Result<Slot> acquire(const std::string& key_name);
  void limit_each_key(bool enabled);
  void count_refusal(Errc cause);
  void add_to(Status& status) const;

 private:
  const ConnectionLimits limits_;
  mutable std::mutex mutex_;
  bool limits_each_key_ = false;
  std::uint32_t connections_ = 0;
  std::map<std::string, std::uint32_t> by_key_;
  decltype(Status::refusals) refusals_{};
};

}  // namespace farblock::target
