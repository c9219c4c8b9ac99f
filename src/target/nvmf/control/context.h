// What the queues and the controllers of one ControlHandler share.
#pragma once

#include <map>
#include <set>
#include <string>
#include <tuple>

#include "export/due_list.h"
#include "export/refusal_log.h"
#include "export/session_table.h"
#include "target/nvmf/control/admission.h"
#include "target/nvmf/control/controller_ids.h"
#include "target/nvmf/control/pending_connections.h"
#include "target/nvmf/control/subsystems.h"

namespace farblock::target::nvmf {

struct ControlSetup {
  Duration connect_timeout{};  ///< For Connect and authentication together.
  std::uint32_t max_discovery_controllers = UINT32_MAX;
  LogCallback log;
  // These must outlive the handler.
  const exports::ExportTable& volumes;
  exports::SessionTable& sessions;
  exports::RefusalLog& refusals;
  exports::Effects& randomness;  ///< Only its random_id() is called.
  Control::Effects& effects;
};

struct ControlContext : ControlSetup {
  explicit ControlContext(ControlSetup setup) : ControlSetup(std::move(setup)) {}

  Admission admission{volumes.offers()};
  Subsystems subsystems{volumes, admission, log};
  PendingConnections pending{connect_timeout};
  ControllerIds controller_ids;
  /// The associations to advance, by their admin queues.
  exports::DueList<ConnectionId> due;

  /// A volume's id, a host's NQN and its key's name.
  using HostOnVolume = std::tuple<std::uint64_t, std::string, std::string>;
  /// Until when a controller that took over while its host was setting it up is left to finish.
  std::map<HostOnVolume, TimePoint> early_takeovers;

  /// A host's active controller, until the host has reset it, shut it down or lost it.
  struct ActivePath {
    ConnectionId admin;
    std::set<ConnectionId> successors;  ///< The standbys that wait for that.
  };
  std::map<HostOnVolume, ActivePath> active_paths;
};

}  // namespace farblock::target::nvmf
