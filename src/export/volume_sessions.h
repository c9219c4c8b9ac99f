// The sessions of one volume, indexed so that no attach or detach has to visit them all.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "export/session.h"
#include "export/volume_status.h"

namespace farblock::exports {

/// Owns the sessions. Their holder must not change, and their rights only by activate().
class VolumeSessions {
 public:
  Session& add(Session session);
  /// Makes a standby active. `generation` is 0 without a claim.
  void activate(Session& session, std::uint64_t generation);
  void erase(const Session& session);

  [[nodiscard]] bool empty() const { return by_holder_.empty(); }
  [[nodiscard]] bool has_writer() const { return writers_ != 0; }
  /// The sessions that have or had the claim.
  [[nodiscard]] const std::vector<Session*>& claimants() const { return claimants_; }
  [[nodiscard]] bool has_connected_claimant() const;
  /// Only those that still have their connection.
  [[nodiscard]] std::vector<const Session*> connected(const std::string& holder) const;
  /// The same, of a stateless client.
  std::vector<Session*> paths(const std::string& holder);
  [[nodiscard]] const std::vector<Session*>& standbys() const { return standbys_; }
  /// The sessions that cannot have queues together with `session`: those of the same holder, and
  /// for a claimant the other claimants. Later paths of a stateless client are among them, but can.
  std::vector<Session*> rivals(const Session& session);
  /// Whether a rival that was fenced can still touch the volume.
  bool has_fenced_queues(const Session& session);
  /// Oldest first.
  [[nodiscard]] std::vector<SessionStatus> status() const;

 private:
  std::multimap<std::string, Session> by_holder_;
  std::vector<Session*> claimants_;
  std::vector<Session*> standbys_;
  std::size_t writers_ = 0;
};

}  // namespace farblock::exports
