// What a target's threads share: its volumes, and the names of its connections and sessions.
#pragma once

#include <compare>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "farblock/fabric_memory.h"
#include "target/state_file.h"
#include "volume/volume.h"

namespace farblock::target {

/// Does not change while the target runs.
struct ServedVolume {
  std::string name;
  std::shared_ptr<volume::Volume> volume;
  std::string state_path;  ///< Empty if its state does not outlive the process.
  VolumeState first_state;
  /// A RAM volume's memory, once for each of the target's domains.
  std::vector<fabric::Region> regions;

  /// The count in its cache epoch.
  [[nodiscard]] std::uint64_t failed_syncs() const {
    return first_state.failed_syncs + volume->failed_syncs();
  }
};

/// A connection, control or queue. No number is used twice.
struct LinkId {
  std::size_t worker = 0;
  std::uint64_t number = 0;

  // NOLINTNEXTLINE(modernize-use-nullptr): it objects to a 0 that the compiler writes.
  auto operator<=>(const LinkId&) const = default;
};

/// What a queue may do, for as long as it lives.
struct Admission {
  std::uint64_t session = 0;
  const ServedVolume* volume = nullptr;
  bool writable = false;
  std::string initiator;  ///< Fit for a log.
};

}  // namespace farblock::target
