// A daemon's status, for the admin socket and the metrics port.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <variant>

#include "bridge/bridge.h"
#include "os/clock.h"
#include "target/target.h"

namespace farblock::service {

struct BridgeStatus : bridge::Status {
  std::map<std::string, exports::VolumeStatus> volumes;  ///< Of the local disks, by socket.
};

struct Snapshot {
  TimePoint time;
  std::variant<target::Status, BridgeStatus> daemon;
};

/// Takes a snapshot. Thread: any, and several may call it at once.
using StatusSource = std::function<Snapshot()>;

}  // namespace farblock::service
