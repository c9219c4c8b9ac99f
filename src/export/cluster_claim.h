// Claims on a volume that several targets serve. The cluster decides them and shuts other targets
// out; this target still fences its own sessions.
#pragma once

#include "export/history.h"
#include "volume/cluster_lock.h"

namespace farblock::exports {

struct ClusterGrant {
  std::uint64_t generation = 0;
  Succession succession;
  History history;
};

/// Blocks. `own_mark` is ExportState::mark(), and `history` has the new stamp and whereabouts.
/// `just_started` is ExportState::has_just_started().
/// Errors: those of check_succession() and of the cluster.
Result<ClusterGrant> take_cluster_claim(volume::ClusterLock& cluster, const std::string& holder,
                                        const AttachRequest& request,
                                        const block::WriteMark& own_mark, History history,
                                        bool just_started);

struct PathClaim {
  std::string holder;
  std::string whereabouts;
  std::uint64_t standby_generation = 0;  ///< For a takeover; 0 for a new session.
  Standing standing;
  bool just_started = false;
};

struct ClusterVerdict {
  Verdict verdict;  ///< With kActive the claim is taken. A takeover that is too late is kProtected.
  History history;
};

/// The same for a stateless client. Blocks. Errors: those of the cluster that may pass.
Result<ClusterVerdict> take_cluster_path(volume::ClusterLock& cluster, const PathClaim& request);

/// Extends this target's mark by what the cluster has recorded of other targets' writers.
block::WriteMark mark_in_cluster(block::WriteMark own, const volume::ClusterLock::Record& record);

}  // namespace farblock::exports
