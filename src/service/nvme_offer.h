// How NVMe hosts reach a volume, as the log, `farblock status` and `farblock list` tell it.
#pragma once

#include <string>
#include <vector>

#include "service/json.h"
#include "target/nvmf/address.h"

namespace farblock::service {

struct NvmeOffer {
  std::string nqn;
  std::vector<target::nvmf::Address> addresses;
  bool needs_secrets = false;  ///< The target has keys.

  /// An `nvme connect` command for each address. A shell reads each as it is meant, whatever the
  /// NQN and the address hold.
  [[nodiscard]] std::vector<std::string> connect_commands() const;
  /// Null if there is no NQN or no address.
  [[nodiscard]] Json json() const;
};

/// What to do with those commands if the offer needs secrets.
inline constexpr const char* kSecretsHint =
    "add the host's secrets, which `farblock nvme-secrets` prints";

}  // namespace farblock::service
