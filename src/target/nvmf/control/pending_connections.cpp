#include "target/nvmf/control/pending_connections.h"

#include <algorithm>

#include "os/error.h"

namespace farblock::target::nvmf {

void PendingConnections::add(exports::ConnectionId id, std::uint16_t port_id,
                             const std::string& expected_on) {
  if (places_.contains(id)) return;
  Line& line = lines_[expected_on.empty() ? port_id : kExpected];
  places_[id] = {&line, line.insert(line.end(), {id, expected_on})};
  if (!expected_on.empty()) ++expected_[expected_on];
}

void PendingConnections::remove(exports::ConnectionId id) {
  const auto place = places_.extract(id);
  if (place.empty()) return;
  const auto [line, entry] = place.mapped();
  const std::string& path = entry->expected_on;
  if (!path.empty() && --expected_[path] == 0) expected_.erase(path);
  line->erase(entry);
}

std::size_t PendingConnections::expected_on(const std::string& path) const {
  const auto found = expected_.find(path);
  return found == expected_.end() ? 0 : found->second;
}

std::optional<PendingConnections::Overdue> PendingConnections::take_overdue(TimePoint now) {
  for (auto& [port_id, line] : lines_) {
    const Duration timeout = port_id == kExpected ? timeout_ * kExpectedFactor : timeout_;
    for (auto at = line.rbegin(); at != line.rend() && at->deadline == TimePoint::max(); ++at) {
      at->deadline = after(now, timeout);
    }
    const bool is_crowded = port_id != kExpected && line.size() > kMaxPerPort;
    if (!is_crowded && (line.empty() || now < line.front().deadline)) continue;
    const exports::ConnectionId id = line.front().id;
    remove(id);
    if (is_crowded) {
      return Overdue{
          id, make_error(Errc::kNoResources,
                         "it is the oldest of over {} that are still connecting", kMaxPerPort)};
    }
    return Overdue{id, make_error(Errc::kTimedOut, "it did not finish connecting within {:g} s",
                                  in_seconds(timeout))};
  }
  return std::nullopt;
}

TimePoint PendingConnections::next_deadline() const {
  TimePoint next = TimePoint::max();
  for (const auto& [port_id, line] : lines_) {
    if (!line.empty()) next = std::min(next, line.front().deadline);
  }
  return next;
}

}  // namespace farblock::target::nvmf
