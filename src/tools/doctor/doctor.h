// Finds out which providers can work on this machine.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "fabric/provider.h"

namespace farblock::tools {

struct ProviderReport {
  std::string scheme;
  fabric::Diagnosis diagnosis;
};

/// Returns a report for each of `schemes`, or for every provider if it is empty. It loads their
/// plug-ins, and may block. Errors: kInvalidArgument for an unknown scheme.
Result<std::vector<ProviderReport>> examine_providers(std::span<const std::string> schemes);

}  // namespace farblock::tools
