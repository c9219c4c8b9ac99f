#include "initiator/recovery/path_selector.h"

#include <algorithm>
#include <utility>

namespace farblock::initiator {
namespace {

using std::chrono::milliseconds;

constexpr Duration kMaxShortTimeout = milliseconds(1000);
constexpr Duration kFirstDelay = milliseconds(1);
// A target that is restarting refuses at no cost, and should be found again quickly.
constexpr Duration kMaxDelayAfterRefusal = milliseconds(100);
// Shorter than the time for which a target keeps the claim of a writer that it has lost.
constexpr Duration kMaxDelay = milliseconds(500);
// Only a person can correct a key, and each denial costs the target a handshake and a log line.
constexpr Duration kDelayAfterDenial = milliseconds(2000);

}  // namespace

void PathSelector::assign(const std::vector<DiskAddress>& addresses, const std::string& first) {
  paths_.clear();
  current_ = 0;
  for (const DiskAddress& address : addresses) {
    if (address.to_string() == first) current_ = paths_.size();
    paths_.push_back({address});
  }
}

Duration PathSelector::connect_timeout(Duration full) const {
  if (!shortens_timeout()) return full;
  return std::min(full / static_cast<Duration::rep>(size() + 1), kMaxShortTimeout);
}

bool PathSelector::note_failure(const Error& error, bool permanent) {
  Path& path = paths_[current_];
  path.short_timeout_expired = shortens_timeout() && error.code == Errc::kTimedOut;
  path.failure = error;
  path.permanent = permanent;
  const Errc kind = is_unreachable(error.code) ? Errc::kDisconnected : error.code;
  const std::uint32_t bit = 1U << static_cast<unsigned>(kind) % 32;
  return (std::exchange(path.codes_seen, path.codes_seen | bit) & bit) == 0;
}

void PathSelector::note_success() {
  failed_attempts_ = 0;
  for (Path& path : paths_) path = {path.address};
}

Duration PathSelector::back_off(Errc code, bool was_attached) {
  // A target that has closed the connection may be back at once. A silent one is tried last.
  if (!was_attached || code == Errc::kTimedOut) select_next();
  if (!was_attached) ++failed_attempts_;
  if (failed_attempts_ % size() != 0) return {};
  const auto denied = [](const Path& path) {
    return path.failure && path.failure->code == Errc::kAccessDenied;
  };
  if (std::ranges::all_of(paths_, denied)) return kDelayAfterDenial;
  const bool refused = code == Errc::kRefused || code == Errc::kDisconnected;
  const Duration delay = std::exchange(delay_, std::clamp(delay_ * 2, kFirstDelay, kMaxDelay));
  return refused ? std::min(delay, kMaxDelayAfterRefusal) : delay;
}

bool PathSelector::all_failed() const {
  return std::ranges::all_of(
      paths_, [](const Path& path) { return path.failure && !path.short_timeout_expired; });
}

bool PathSelector::all_failed_permanently() const {
  return std::ranges::all_of(paths_, &Path::permanent);
}

std::optional<Error> PathSelector::failures() const {
  std::optional<Error> all;
  for (const Path& path : paths_) {
    if (!path.failure) continue;
    const Errc code = all && !is_unreachable(all->code) ? all->code : path.failure->code;
    all = Error{code, (all ? all->message + "; " : "") + path.failure->message};
  }
  return all;
}

}  // namespace farblock::initiator
