#include "target/connection_limiter.h"

#include "os/error.h"

namespace farblock::target {

Result<ConnectionLimiter::Slot> ConnectionLimiter::acquire(const std::string& key_name) {
  const std::lock_guard lock(mutex_);
  const auto count = by_key_.find(key_name);
  if (limits_each_key_ && count != by_key_.end() && count->second >= limits_.connections_per_key) {
    return fail(Errc::kNoResources,
                "one key has at most {} connections; close some disks or use fewer queues",
                limits_.connections_per_key);
  }
  if (connections_ >= limits_.connections) {
    return fail(Errc::kNoResources,
                "a target has at most {} connections; use fewer queues or another target",
                limits_.connections);
  }
  ++connections_;
  ++by_key_[key_name];
  return Slot(this, [this, key_name](void* /*self*/) {
    const std::lock_guard releasing(mutex_);
    --connections_;
    if (--by_key_[key_name] == 0) by_key_.erase(key_name);
  });
}

void ConnectionLimiter::limit_each_key(bool enabled) {
  const std::lock_guard lock(mutex_);
  limits_each_key_ = enabled;
}

void ConnectionLimiter::count_refusal(Errc cause) {
  const std::lock_guard lock(mutex_);
  ++refusals_[static_cast<std::size_t>(cause) % refusals_.size()];
}

void ConnectionLimiter::add_to(Status& status) const {
  const std::lock_guard lock(mutex_);
  status.connections += connections_;
  for (std::size_t i = 0; i < refusals_.size(); ++i) status.refusals[i] += refusals_[i];
}

}  // namespace farblock::target
