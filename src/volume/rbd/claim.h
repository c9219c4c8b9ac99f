// The claim on an RBD image: its exclusive lock, and a record of the holder in its metadata.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "farblock/result.h"
#include "volume/cluster_lock.h"
#include "volume/rbd/record.h"

namespace farblock::volume {

/// This target's own part in the claim.
struct RbdOwnState {
  bool held = false;  ///< One of its writers has the claim.
  /// The address under which it last took a claim. That client needs no fencing: it is the present
  /// one, or it was closed with no request left.
  std::string client;
};

/// As ClusterLock::take_claim(). Returns the new record, whose `client` is this target.
/// Errors: also kDisconnected if this client is blocklisted, or has lost the lock that it held.
Result<RbdRecord> take_rbd_claim(RbdImage& image, const ClusterLock::ClaimRequest& request,
                                 const RbdOwnState& own);

/// As ClusterLock::drop_claim(). With no `note` the recorded one stays. Does nothing without the
/// lock.
Result<> drop_rbd_claim(RbdImage& image, bool released,
                        const std::optional<std::string>& note = {});

/// Needs the claim. Records that its holder has lost data, and must not continue.
Result<> record_rbd_shrink(RbdImage& image);

/// Runs `operation`, for which librbd needs the lock, on an image whose claim this target does not
/// hold. It must change no data. The holder's claim stays valid.
Result<> maintain_unclaimed_rbd_image(RbdImage& image, const RbdOwnState& own,
                                      const std::function<Result<>()>& operation);

}  // namespace farblock::volume
