// Lets the owner of many workers do without a timer for each.
#pragma once

#include "farblock/fabric.h"

namespace farblock::fabric {

/// Closes the timer of a new worker. Its fd() then never becomes readable for a deadline, so the
/// owner must wake and poll it regularly for as long as one matters. A deadline is noticed by the
/// second poll after it.
void close_timer(Worker& worker);

}  // namespace farblock::fabric
