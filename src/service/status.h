// A daemon's status, for the admin socket and the metrics port.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <variant>

#include "bridge/bridge.h"
#include "os/clock.h"
#include "service/nvme_offer.h"
#include "target/target.h"

namespace farblock::service {

struct BridgeStatus : bridge::Status {
  std::map<std::string, exports::VolumeStatus> volumes;  ///< Of the local disks, by socket.
};

struct NvmeStatus {
  std::vector<target::nvmf::Address> addresses;
  std::map<std::string, std::string> nqns;  ///< By the volume's name.
  bool needs_secrets = false;

  [[nodiscard]] NvmeOffer offer_of(const std::string& volume) const {
    const auto found = nqns.find(volume);
    return {found == nqns.end() ? "" : found->second, addresses, needs_secrets};
  }
};

struct Snapshot {
  TimePoint time;
  std::variant<target::Status, BridgeStatus> daemon;
  NvmeStatus nvme;  ///< Of a target.
};

/// Takes a snapshot. Thread: any, and several may call it at once.
using StatusSource = std::function<Snapshot()>;

}  // namespace farblock::service
