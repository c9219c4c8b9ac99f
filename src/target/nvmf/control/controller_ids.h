// Gives each controller of a target its id.
#pragma once

#include <cstdint>
#include <map>
#include <optional>

#include "export/session.h"
#include "protocol/nvme/connect.h"

namespace farblock::target::nvmf {

/// Ids are random, because a host refuses two paths to a subsystem that have the same id, and two
/// targets of one Ceph image know nothing of each other's.
class ControllerIds {
 public:
  /// Half of the ids stay free, so that a free one is soon found.
  static constexpr std::size_t kMost = nvme::ConnectData::kLastController / 2;

  /// Returns nothing if kMost are in use. An id is never 0.
  std::optional<std::uint16_t> take(exports::ConnectionId admin_queue, std::uint64_t random) {
    if (admin_queues_.size() == kMost) return std::nullopt;
    for (;; ++random) {
      const auto id = static_cast<std::uint16_t>(1 + random % nvme::ConnectData::kLastController);
      if (admin_queues_.emplace(id, admin_queue).second) return id;
    }
  }
  void give_back(std::uint16_t id) { admin_queues_.erase(id); }

  [[nodiscard]] std::optional<exports::ConnectionId> admin_queue_of(std::uint16_t id) const {
    const auto found = admin_queues_.find(id);
    return found == admin_queues_.end() ? std::nullopt : std::optional(found->second);
  }

 private:
  std::map<std::uint16_t, exports::ConnectionId> admin_queues_;
};

}  // namespace farblock::target::nvmf
