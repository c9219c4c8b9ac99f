// Finds out who uses which key while a name has several.
#pragma once

#include "target/control_plane.h"

namespace farblock::target {

/// Fills in Status::rotating_keys, and marks the sessions of Status::volumes.
void add_key_users(const ControlPlane& control, Status& status);

}  // namespace farblock::target
