// The sessions of one volume, indexed so that no attach or detach has to visit them all.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "export/session.h"
#include "export/volume_status.h"

namespace farblock::exports {

/// Owns the sessions. Their holder, generation and right to write must not change.
class VolumeSessions {
 public:
  Session& add(Session session);
  void erase(const Session& session);

  [[nodiscard]] bool empty() const { return by_holder_.empty(); }
  [[nodiscard]] bool has_writer() const { return writers_ != 0; }
  /// The sessions that have or had the claim.
  [[nodiscard]] const std::vector<Session*>& claimants() const { return claimants_; }
  [[nodiscard]] bool has_connected_claimant() const;
  /// Only those that still have their connection.
  [[nodiscard]] std::vector<const Session*> connected(const std::string& holder) const;
  /// The sessions that cannot have queues together with `session`: those of the same holder, and
  /// for a claimant the other claimants.
  std::vector<Session*> rivals(const Session& session);
  /// Oldest first.
  [[nodiscard]] std::vector<SessionStatus> status() const;

 private:
  std::multimap<std::string, Session> by_holder_;
  std::vector<Session*> claimants_;
  std::size_t writers_ = 0;
};

}  // namespace farblock::exports
