// A daemon's entry in `farblock status --json`.
#pragma once

#include "service/json.h"
#include "service/status.h"

namespace farblock::service {

/// Adds "volumes" or "disks" to `entry`, with the rates between two snapshots of one daemon.
void add_status(Json& entry, const Snapshot& before, const Snapshot& now);

}  // namespace farblock::service
