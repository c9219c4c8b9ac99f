// What a daemon tells of itself, to the admin socket and the metrics port.
#pragma once

#include <functional>
#include <string_view>
#include <variant>

#include "bridge/bridge.h"
#include "os/clock.h"
#include "target/target.h"

namespace farblock::service {

struct Snapshot {
  TimePoint time;
  std::variant<target::Status, bridge::Status> daemon;
};

/// Thread: any, several at once.
using StatusSource = std::function<Snapshot()>;

/// The daemon must outlive the result and its copies.
StatusSource status_of(bridge::Bridge& bridge);

/// The word for an Errc's number in JSON and in metrics, such as "no_space"; empty if it is no
/// error.
std::string_view cause_name(std::size_t number);

}  // namespace farblock::service
