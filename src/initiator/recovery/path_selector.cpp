// Keeps the record of each path's failures.
#include "initiator/recovery/path_selector.h"

#include <algorithm>

namespace farblock::initiator {

PathSelector::PathSelector(const std::vector<DiskAddress>& addresses, const std::string& first) {
  for (const DiskAddress& address : addresses) {
    if (address.to_string() == first) current_ = paths_.size();
    paths_.push_back({address});
  }
}

Duration PathSelector::connect_timeout(Duration full) const {
  constexpr Duration kMaxHurried = std::chrono::seconds(1);
  if (!hurried()) return full;
  return std::min(full / static_cast<Duration::rep>(size() + 1), kMaxHurried);
}

bool PathSelector::note_failure(const Error& error, bool lasting) {
  Path& path = paths_[current_];
  path.was_hurried = hurried() && error.code == Errc::kTimedOut;
  path.failure = error;
  path.lasting = lasting;
  const Errc kind = is_absence(error.code) ? Errc::kDisconnected : error.code;
  const std::uint32_t bit = 1U << static_cast<unsigned>(kind) % 32;
  const bool news = (path.codes_seen & bit) == 0;
  path.codes_seen |= bit;
  return news;
}

void PathSelector::note_success() {
  for (Path& path : paths_) path = {path.address};
}

bool PathSelector::all_failed() const {
  return std::all_of(paths_.begin(), paths_.end(),
                     [](const Path& path) { return path.failure && !path.was_hurried; });
}

bool PathSelector::all_failed_lastingly() const {
  return std::all_of(paths_.begin(), paths_.end(), [](const Path& path) { return path.lasting; });
}

bool PathSelector::all_denied() const {
  return std::all_of(paths_.begin(), paths_.end(), [](const Path& path) {
    return path.failure && path.failure->code == Errc::kAccessDenied;
  });
}

std::optional<Error> PathSelector::failures() const {
  std::optional<Error> all;
  for (const Path& path : paths_) {
    if (!path.failure) continue;
    if (!all) {
      all = path.failure;
      continue;
    }
    if (is_absence(all->code)) all->code = path.failure->code;
    all->message += "; " + path.failure->message;
  }
  return all;
}

}  // namespace farblock::initiator
