// The entries of a table that need attention, now or at a deadline.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <utility>

#include "os/clock.h"

namespace farblock::exports {

/// Holds each id once, with the earliest time asked for. Every call takes logarithmic time.
template <typename Id>
class DueList {
 public:
  /// By default the entry is due at once, because it has changed.
  void add(Id id, TimePoint due = TimePoint::min()) {
    const auto [known, is_new] = due_of_.try_emplace(id, due);
    if (!is_new && known->second <= due) return;
    by_time_.erase({std::exchange(known->second, due), id});
    by_time_.insert({due, id});
  }

  /// Removes and returns the earliest entry, if it is due.
  std::optional<Id> take(TimePoint now) {
    if (by_time_.empty() || now < next()) return std::nullopt;
    const Id id = by_time_.extract(by_time_.begin()).value().second;
    due_of_.erase(id);
    return id;
  }

  [[nodiscard]] TimePoint next() const {
    return by_time_.empty() ? TimePoint::max() : by_time_.begin()->first;
  }

 private:
  std::set<std::pair<TimePoint, Id>> by_time_;
  std::map<Id, TimePoint> due_of_;
};

}  // namespace farblock::exports
