// The plug-in's implementation of RbdPoolClient.
#pragma once

#include <atomic>
#include <memory>

#include "volume/rbd/pool_client.h"

namespace farblock::volume::rbd {

/// Blocks. Sets `connected` once a monitor has answered.
Result<std::shared_ptr<RbdPoolClient>> open_pool_client(const RbdSpec& spec,
                                                        std::atomic<bool>& connected);

/// A progress callback for librbd, whose context is an RbdCall.
inline int count_step(std::uint64_t /*done*/, std::uint64_t /*total*/, void* call) {
  ++static_cast<RbdCall*>(call)->steps;
  return 0;
}

}  // namespace farblock::volume::rbd
