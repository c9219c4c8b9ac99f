// A provider of frames alone, in memory, whose links tamper with each frame. As on `rdma` and
// `ucx`, it leaves the proof of keys to the fabric's core.
#pragma once

#include "farblock/fabric.h"
#include "fuzz/input.h"

namespace farblock::fuzz {

/// For one worker, which connects to its own listener. `input` must outlive it.
fabric::Domain open_tampering_domain(Input& input);

}  // namespace farblock::fuzz
