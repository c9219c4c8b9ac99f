// A snapshot in Prometheus's text format.
#pragma once

#include <string>

#include "service/status.h"

namespace farblock::service {

/// Labels contain only fixed words and what the operator configured, never a peer's text.
std::string metrics_text(const Snapshot& snapshot);

}  // namespace farblock::service
