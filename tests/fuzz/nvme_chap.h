// A host's side of DH-HMAC-CHAP, with a mistake now and then.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "farblock/key.h"
#include "fuzz/nvme_commands.h"

namespace farblock::fuzz {

/// Returns the command's data, or nothing if it has failed.
using RunNvmeCommand = std::function<std::optional<Buffer>(const NvmeCommand&)>;

/// Runs one transaction, in which the host tries to prove `key`.
void authenticate(Input& input, const Key& key, const std::string& host,
                  const std::string& subsystem, const RunNvmeCommand& run);

}  // namespace farblock::fuzz
