// One run of the simulation.
#pragma once

#include <cstdint>
#include <string>

#include "simulation/model.h"

namespace farblock::simulation {

struct Outcome {
  std::string violation;  ///< The first rule that was broken, if any.
  std::uint64_t digest;
  EventCounts counts;
};

/// Bursts of requests, each met by faults; then calm, in which all must work again; then the
/// clients die, and the target must be left with nothing. `traced` prints the whole story.
Outcome simulate(std::uint64_t seed, bool traced);

}  // namespace farblock::simulation
