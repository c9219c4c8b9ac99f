// A controller's asynchronous events, and the request that waits for one.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "protocol/nvme/command.h"

namespace farblock::target::nvmf {

enum class Notice : std::uint8_t { kNamespaceChanged, kAnaChanged, kDiscoveryChanged };

/// A notice is reported once, and is then masked until the host has read its log page. One that
/// the host has not enabled is kept, because a host enables notices only after its first look.
class Notices {
 public:
  /// With more, a request could not be told from one that was sent before the last notice arrived.
  static constexpr std::size_t kMaxRequests = 1;

  struct Report {
    nvme::Command request;
    std::uint32_t result;
  };

  /// The bits of the Asynchronous Event Configuration feature that such a controller supports.
  static std::uint32_t supported(bool discovery);

  /// Returns false if one is waiting already.
  bool add_request(const nvme::Command& request);
  /// Removes the waiting request, unless `id` names another command.
  std::optional<nvme::Command> take_request(std::optional<std::uint16_t> id = {});

  void raise(Notice notice);
  /// Whether it was raised, and its log page has not been read since.
  [[nodiscard]] bool is_pending(Notice notice) const {
    return states_[static_cast<std::size_t>(notice)] != State::kNone;
  }
  /// The host has read this log page, and has not asked to retain its event.
  void on_log_read(std::uint8_t log_id);
  /// `enabled` is the value of the Asynchronous Event Configuration feature.
  std::optional<Report> take_report(std::uint32_t enabled);

  /// Asks for a sign that the host is still there. An ANA notice is due until some notice has been
  /// sent, even if it is masked or its log is read. Only the first call counts.
  void probe();
  /// Whether a request has followed that notice. A read of the log would prove nothing, because
  /// hosts also read it unasked.
  [[nodiscard]] bool has_answered_probe() const { return probe_ == Probe::kAnswered; }
  /// For a host that takes no ANA notices, the second keep-alive after probe() is the answer.
  void on_keep_alive(std::uint32_t enabled);
  static bool can_probe(std::uint32_t enabled);

 private:
  enum class State : std::uint8_t { kNone, kRaised, kReported };
  enum class Probe : std::uint8_t { kNone, kDue, kSent, kAnswered };

  std::optional<nvme::Command> request_;
  Probe probe_ = Probe::kNone;
  unsigned keep_alives_ = 0;       // Since probe().
  std::array<State, 3> states_{};  // By Notice.
};

}  // namespace farblock::target::nvmf
