// Logs refused requests, without warning again of each retry.
#pragma once

#include <set>
#include <string>

#include "export/claim.h"
#include "export/session.h"
#include "os/error.h"

namespace farblock::exports {

/// Thread: one.
class RefusalLog {
 public:
  explicit RefusalLog(LogCallback log) : log_(std::move(log)) {}

  /// A refusal that is `routine`, or that this key has had lately, is logged only for debugging.
  void report(const Peer& peer, const std::string& request, const std::string& why, bool routine) {
    if (recent_.size() == kMaxRecent) recent_.clear();
    const bool is_new = !routine && recent_.insert(peer.key_name + '\n' + why).second;
    log(log_, is_new ? LogLevel::kWarning : LogLevel::kDebug, "refused the {} of {}: {}", request,
        printable(holder_of(peer.key_name, peer.address)), why);
  }

  /// Call it after every event.
  void advance(TimePoint now) {
    if (now - since_ >= kKeptFor) recent_.clear();
    if (recent_.empty()) since_ = now;
  }

 private:
  static constexpr std::size_t kMaxRecent = 1024;
  static constexpr Duration kKeptFor = std::chrono::minutes(1);

  const LogCallback log_;
  std::set<std::string> recent_;
  TimePoint since_;
};

}  // namespace farblock::exports
