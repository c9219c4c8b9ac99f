// What a daemon tells of itself, to the admin socket and the metrics port.
#pragma once

#include <functional>

namespace farblock::target {
class Target;
}
namespace farblock::bridge {
class Bridge;
}

namespace farblock::service {

struct Snapshot;

/// Thread: any, several at once.
using StatusSource = std::function<Snapshot()>;

/// The daemon must outlive the result and its copies.
StatusSource status_of(target::Target& target);
StatusSource status_of(bridge::Bridge& bridge);

}  // namespace farblock::service
