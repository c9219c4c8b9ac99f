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
/// Errors: those of check_succession() and of the cluster.
Result<ClusterGrant> take_cluster_claim(volume::ClusterLock& cluster, const std::string& holder,
                                        const AttachRequest& request,
                                        const block::WriteMark& own_mark, History history);

/// Extends this target's mark by what the cluster has recorded of other targets' writers.
block::WriteMark mark_in_cluster(block::WriteMark own, const volume::ClusterLock::Record& record);

}  // namespace farblock::exports
