// One run of a sequence of operations, with one fault, on a real connection and against the model.
#pragma once

#include "model.h"

namespace farblock::fabric {

struct Trial {
  enum Fault {
    kNone,
    kInitiatorCloses,
    kInitiatorAborts,
    kOwnerCloses,
    kOwnerAborts,
    kOwnerVanishes,
    kOwnerStalls,
    kRegionWithdrawn,
    kWrongKey,
    kFaults
  };
  enum Memory { kAllocated, kHeap, kFile, kMemories };

  std::vector<Step> steps;
  int fault = kNone;
  std::size_t fault_before = 0;  ///< The index of a step, or their count.
  int memory = kAllocated;
  std::uint32_t depth = 64;
};

/// The first rule that was broken, or nothing. `address` is where the owner listens.
std::string run_trial(const Trial& trial, const Domain& initiator, const Domain& owner,
                      const std::string& address);

}  // namespace farblock::fabric
