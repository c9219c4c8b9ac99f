// A session's control connection, at the target: relays between its endpoint and the handler.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "target/native/server.h"

namespace farblock::target::native {

/// Thread: its worker's.
class ControlConnection final : private fabric::Handler {
 public:
  ControlConnection(PollGroup& group, ConnectionId id, ConnectionLimiter::Slot slot)
      : group_(group), id_(id), slot_(std::move(slot)) {}

  Result<> accept(fabric::Request& request);
  void send(const protocol::Control& reply);
  void hang_up();

 private:
  void on_message(fabric::Endpoint& endpoint, fabric::Message& message) override;
  void on_completion(fabric::Endpoint& endpoint, const fabric::Completion& completion) override;
  void on_error(fabric::Endpoint& endpoint, const Error& error) override;
  void on_closed(fabric::Endpoint& endpoint) override;
  void close_for_violation(std::string_view why);
  void report_end(std::string cause);

  PollGroup& group_;
  const ConnectionId id_;
  const ConnectionLimiter::Slot slot_;
  fabric::Endpoint* endpoint_ = nullptr;  // Null once it is ending.
  std::uint32_t unanswered_ = 0;
  std::uint64_t replies_ = 0;
  std::map<std::uint64_t, std::vector<std::byte>> sending_;  // Payloads, by their reply's number.
};

}  // namespace farblock::target::native
