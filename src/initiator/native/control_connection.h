// The initiator's end of a control connection: the hello, and the framing of requests and replies.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "farblock/fabric.h"
#include "initiator/native/control_link.h"

namespace farblock::initiator::native {

/// Reports its events from the worker's poll().
/// Thread: the fabric worker's. Destroy the worker first, unless close() has finished.
class ControlConnection final : public ControlLink, private fabric::Handler {
 public:
  explicit ControlConnection(fabric::Worker& worker) : worker_(worker) {}

  Result<> connect(const std::string& target, const Options& options, Events& events) override;
  Result<std::uint32_t> send(protocol::Control request) override;
  void abort() override;
  [[nodiscard]] std::optional<std::string> numeric_address() const override;
  /// Like send(), but it keeps the request's own sequence number.
  Result<> send_numbered(const protocol::Control& request);
  /// Aborts for good. Calls `on_closed` once no endpoint uses this object, which may be at once.
  void close(std::function<void()> on_closed);
  /// Null before connect(), after abort(), and once the endpoint has closed.
  [[nodiscard]] fabric::Endpoint* endpoint() const { return endpoint_; }

 private:
  /// A reply whose payload is still arriving.
  struct LargeReply {
    std::vector<std::byte> header;
    std::vector<std::byte> payload;
  };

  void deliver(Bytes header, Bytes payload);
  Result<> receive_large(fabric::Message& message);

  void on_connected(fabric::Endpoint& endpoint) override;
  void on_completion(fabric::Endpoint& endpoint, const fabric::Completion& completion) override;
  void on_message(fabric::Endpoint& endpoint, fabric::Message& message) override;
  void on_error(fabric::Endpoint& endpoint, const Error& error) override;
  void on_closed(fabric::Endpoint& endpoint) override;

  fabric::Worker& worker_;
  Events* events_ = nullptr;
  fabric::Endpoint* endpoint_ = nullptr;
  std::size_t open_endpoints_ = 0;  // With those that were aborted.
  std::function<void()> on_all_closed_;
  std::uint32_t sequence_ = 0;
  std::map<std::uint64_t, std::vector<std::byte>> payloads_;  // Of unfinished sends, by sequence.
  std::map<std::uint64_t, LargeReply> receiving_;             // By the receive's context.
  std::uint64_t receives_ = 0;
  std::size_t receiving_on_endpoint_ = 0;  // The others are of connections that were aborted.
};

}  // namespace farblock::initiator::native
