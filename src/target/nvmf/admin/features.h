// The commands Get Features and Set Features.
#pragma once

#include <cstdint>

#include "protocol/nvme/reply.h"
#include "target/nvmf/admin/description.h"

namespace farblock::target::nvmf {

/// The features that a host can change. The others keep their defaults.
struct Features {
  /// The unit to which a keep-alive timeout is rounded up.
  static constexpr std::uint32_t kKeepAliveStepMs = 100;

  /// The defaults.
  explicit Features(const ControllerInfo& info);

  /// The feature's entry in the log page "Feature Identifiers Supported and Effects".
  static std::uint32_t effects(const ControllerInfo& info, std::uint8_t feature_id);

  [[nodiscard]] nvme::Reply get(const ControllerInfo& info, const nvme::Command& command) const;
  nvme::Reply set(const ControllerInfo& info, const nvme::Command& command);

  std::uint32_t io_queues;
  bool io_queues_in_use = false;  ///< Their number can no longer change.
  std::uint32_t keep_alive_ms;
  std::uint32_t enabled_events = 0;
  bool relaxed_atomicity = false;
};

}  // namespace farblock::target::nvmf
