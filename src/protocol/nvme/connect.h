// Checks a Connect command and reads its data.
#pragma once

#include <algorithm>
#include <cstddef>
#include <string>

#include "protocol/nvme/limits.h"
#include "protocol/nvme/names.h"
#include "protocol/nvme/reply.h"

namespace farblock::nvme {

struct ConnectData {
  /// On an admin queue, asks the target to choose the controller's id.
  static constexpr std::uint16_t kAnyController = 0xffff;
  /// The ids from 0 to this one can be given to controllers.
  static constexpr std::uint16_t kLastController = 0xffef;

  Uuid host_id{};
  std::uint16_t controller_id = 0;
  std::string subsystem_nqn;  ///< Both names have passed check_host_nqn().
  std::string host_nqn;
};

/// The values are what "Connect Invalid Parameters" reports: an offset, and bit 16 for the data.
enum class ConnectField : std::uint32_t {
  kQueueId = 42,
  kQueueSize = 44,
  kHostId = 1 << 16 | offsetof(nvmf_connect_data, hostid),
  kControllerId = 1 << 16 | offsetof(nvmf_connect_data, cntlid),
  kSubsystemNqn = 1 << 16 | offsetof(nvmf_connect_data, subsysnqn),
  kHostNqn = 1 << 16 | offsetof(nvmf_connect_data, hostnqn),
};

inline Reply invalid_parameter(ConnectField field) {
  return {error(NVME_SC_CONNECT_INVALID_PARAM, NVME_SCT_CMD_SPECIFIC),
          static_cast<std::uint32_t>(field),
          {}};
}

struct ConnectFault {
  Reply reply;
  std::string why;  ///< For the log. It holds none of the host's text.
};

/// Checks all that needs no knowledge of volumes and controllers. `command` is a Connect.
inline tl::expected<ConnectData, ConnectFault> parse_connect(const Command& command, Bytes data) {
  const auto fault = [](Reply reply, std::string why) {
    return tl::unexpected(ConnectFault{std::move(reply), std::move(why)});
  };
  const Connect connect(command);
  if (connect.format != 0) {
    return fault({error(NVME_SC_CONNECT_FORMAT, NVME_SCT_CMD_SPECIFIC), 0, {}},
                 "its Connect command has an unknown format");
  }
  if (data.size() != sizeof(nvmf_connect_data)) {
    return fault({error(NVME_SC_SGL_INVALID_DATA), 0, {}},
                 "the data of its Connect command does not have 1024 bytes");
  }
  if (connect.entries < 2 || connect.entries > kMaxQueueEntries) {
    return fault(invalid_parameter(ConnectField::kQueueSize),
                 "it asks for a queue size of " + std::to_string(connect.entries) +
                     ", and a queue has 2 to " + std::to_string(kMaxQueueEntries) + " entries");
  }
  const auto raw = *take<nvmf_connect_data>(data);
  const auto text = [](const auto& field) {
    return std::string(field, std::ranges::find(field, '\0'));
  };
  ConnectData parsed{.controller_id = std::bit_cast<Le16>(raw.cntlid),
                     .subsystem_nqn = text(raw.subsysnqn),
                     .host_nqn = text(raw.hostnqn)};
  std::ranges::copy(raw.hostid, parsed.host_id.begin());
  // spdk_nvme_perf gives no name unless it is told one.
  if (parsed.host_nqn.empty()) parsed.host_nqn = nqn_of(parsed.host_id);
  if (const auto valid = check_host_nqn(parsed.subsystem_nqn); !valid) {
    return fault(invalid_parameter(ConnectField::kSubsystemNqn),
                 "it names no valid subsystem: " + valid.error().message);
  }
  if (const auto valid = check_host_nqn(parsed.host_nqn); !valid) {
    return fault(
        invalid_parameter(ConnectField::kHostNqn),
        "its host NQN is not valid: " + valid.error().message + "; correct its /etc/nvme/hostnqn");
  }
  if (connect.queue_id == 0 && parsed.controller_id != ConnectData::kAnyController) {
    return fault(invalid_parameter(ConnectField::kControllerId),
                 "it asks for a static controller, and this target has only dynamic ones");
  }
  return parsed;
}

}  // namespace farblock::nvme
