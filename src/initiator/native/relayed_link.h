// A session's control connection on a worker that other sessions share.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "initiator/control/strand.h"
#include "initiator/native/control_link.h"
#include "initiator/native/control_worker.h"
#include "os/working_folder.h"

namespace farblock::initiator::native {

/// Passes each call to a ControlConnection on the control loop, and its events back to the strand.
/// So the loop answers keep-alives and serves other sessions even while this strand is blocked.
/// Thread: the strand. Destroy it after the strand has ended.
class RelayedLink final : public ControlLink {
 public:
  /// `log` gets what the fabric says of its connections.
  RelayedLink(std::shared_ptr<ControlWorker> worker, std::shared_ptr<Strand> strand,
              LogCallback log);
  /// Waits a moment for the connection to close.
  ~RelayedLink() override;

  Result<> connect(const std::string& target, const Options& options, Events& events) override;
  Result<std::uint32_t> send(protocol::Control request) override;
  void abort() override;
  [[nodiscard]] std::optional<std::string> numeric_address() const override {
    return numeric_address_;
  }

 private:
  class Relay;

  const std::shared_ptr<ControlWorker> worker_;
  const LogCallback log_;
  const os::WorkingFolder folder_;
  Relay* relay_;  // The worker keeps it, because an endpoint can outlive this link.
  Events* events_ = nullptr;
  std::uint64_t attempt_ = 0;  // Rises at each connect and abort, which drops earlier events.
  std::uint32_t sequence_ = 0;
  std::optional<std::string> numeric_address_;
};

}  // namespace farblock::initiator::native
