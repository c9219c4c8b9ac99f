// A controller's asynchronous events, and the requests that wait for one.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "protocol/nvme/command.h"

namespace farblock::target::nvmf {

enum class Notice : std::uint8_t { kNamespaceChanged, kAnaChanged, kDiscoveryChanged };

/// A notice is reported once, and is then masked until the host has read its log page. One that
/// the host has not enabled is kept, because a host enables notices only after its first look.
class Notices {
 public:
  static constexpr std::size_t kMaxRequests = 4;

  struct Report {
    nvme::Command request;
    std::uint32_t result;
  };

  /// The bits of the Asynchronous Event Configuration feature that such a controller supports.
  static std::uint32_t supported(bool discovery);

  /// Returns false if too many are waiting.
  bool add_request(const nvme::Command& request);
  /// Removes the waiting request with that command id, or else the oldest.
  std::optional<nvme::Command> take_request(std::optional<std::uint16_t> id = {});

  void raise(Notice notice);
  /// The host has read this log page, and has not asked to retain its event.
  void on_log_read(std::uint8_t log_id);
  /// `enabled` is the value of the Asynchronous Event Configuration feature.
  std::optional<Report> take_report(std::uint32_t enabled);

 private:
  enum class State : std::uint8_t { kNone, kRaised, kReported };

  std::vector<nvme::Command> requests_;
  std::array<State, 3> states_{};  // By Notice.
};

}  // namespace farblock::target::nvmf
