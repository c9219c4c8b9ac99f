// A blocking client for the control steps that need no session.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "farblock/volumes.h"
#include "initiator/address.h"
#include "initiator/native/control_connection.h"
#include "protocol/native/listing.h"

namespace farblock::initiator::native {

/// A ControlConnection with its own worker, on which each call blocks. Thread: one.
class CommandClient final : private ControlConnection::Events {
 public:
  /// `options` must outlive it.
  CommandClient(const DiskOptions& options, std::unique_ptr<fabric::Worker> worker)
      : options_(options), connection_(*worker), worker_(std::move(worker)) {}
  ~CommandClient();

  Result<> connect(const std::string& target, Duration timeout);
  [[nodiscard]] bool has_feature(std::uint64_t feature) const { return (features_ & feature) != 0; }
  [[nodiscard]] Duration control_timeout() const { return options_.control_timeout; }

  /// Waits for the reply, by default for the control timeout. Each progress notice starts that time
  /// again. A reply that refuses the request is returned as an error.
  Result<protocol::Control> call(const protocol::Control& request,
                                 std::optional<Duration> timeout = std::nullopt,
                                 const ProgressCallback& progress = {});
  /// Asks for one page. `flags` are those of protocol::ListRequest.
  Result<protocol::Listing> list(std::uint32_t flags, const std::string& text);
  /// Whether the last request has been sent and not answered.
  [[nodiscard]] bool awaits_reply() const { return sequence_ != 0 && !reply_; }

 private:
  Result<> wait_for(const std::function<bool()>& done, Duration timeout,
                    const ProgressCallback& progress = {});

  void on_connected(std::uint64_t target_features) override;
  void on_message(const protocol::Control& message) override;
  void on_failure(const Error& error) override;

  const DiskOptions& options_;
  ControlConnection connection_;
  bool connected_ = false;
  std::uint64_t features_ = 0;
  protocol::Step step_{};  // Of the last request.
  std::uint32_t sequence_ = 0;
  std::optional<protocol::Control> reply_;
  std::optional<Error> failure_;
  Progress progress_;
  TimePoint heard_at_;
  std::unique_ptr<fabric::Worker> worker_;  // Destroyed first: its operations point into the above.
};

/// When a command goes on to the next address after a target has accepted its connection.
enum class NextTarget : std::uint8_t {
  kIfUnreachable,
  /// Only after a reply with kRefused. The targets may have different pools, or the first may still
  /// be at work on a pool that they share.
  kIfRefused,
};

using CommandSteps = std::function<Result<>(CommandClient& client, const DiskAddress& address)>;

/// Runs `steps` on the first target that answers. An error starts with "cannot VERB ADDRESS".
Result<> run_command(const std::vector<std::string>& addresses, const DiskOptions& options,
                     std::string_view verb, const CommandSteps& steps,
                     NextTarget next = NextTarget::kIfUnreachable);

}  // namespace farblock::initiator::native
