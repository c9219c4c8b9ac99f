// Decides when a volume's state is saved: one save at a time, and a failed one again later.
#pragma once

#include <optional>
#include <string>
#include <utility>

#include "export/state_file.h"
#include "os/clock.h"

namespace farblock::exports {

class StateSaver {
 public:
  explicit StateSaver(VolumeState durable) : durable_(std::move(durable)) {}

  void request() { requested_ = true; }
  /// When to call begin(). Linux reports a failed sync only once, so a new count is saved unasked.
  [[nodiscard]] TimePoint due(std::uint64_t failed_syncs) const {
    if (saving_) return TimePoint::max();
    if (requested_) return TimePoint::min();
    return failed_ || failed_syncs != durable_.failed_syncs ? retry_at_ : TimePoint::max();
  }
  /// Returns false if `state` is durable already. Otherwise the caller saves it and calls finish().
  bool begin(const VolumeState& state, TimePoint now) {
    requested_ = failed_ = false;
    if (state == durable_) return false;
    saving_ = state;
    retry_at_ = now + kRetryAfter;
    return true;
  }
  void finish(bool saved) {
    if (saved) durable_ = std::move(*saving_);
    saving_.reset();
    failed_ = !saved;
  }

  [[nodiscard]] bool saving() const { return saving_.has_value(); }
  [[nodiscard]] const VolumeState& durable() const { return durable_; }
  /// Whether the first attempt to save `note` has yet to end.
  [[nodiscard]] bool is_pending(const std::string& note) const {
    return (saving_ && saving_->note != note) || ((saving_ || requested_) && durable_.note != note);
  }
  /// The same for a whole state.
  [[nodiscard]] bool is_pending(const VolumeState& state) const {
    return saving_ || (requested_ && durable_ != state);
  }

 private:
  static constexpr Duration kRetryAfter = std::chrono::seconds(1);

  VolumeState durable_;
  std::optional<VolumeState> saving_;
  bool requested_ = false;
  bool failed_ = false;
  TimePoint retry_at_;
};

}  // namespace farblock::exports
