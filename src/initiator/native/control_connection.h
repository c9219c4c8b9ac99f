// The initiator's end of a control connection: the hello, and the framing of requests and replies.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "farblock/disk.h"
#include "farblock/fabric.h"
#include "os/clock.h"
#include "protocol/native/control.h"

namespace farblock::initiator::native {

/// Holds at most one endpoint at a time. No call blocks.
/// Thread: the fabric worker's. The worker must be destroyed first.
class ControlConnection final : private fabric::Handler {
 public:
  /// Called from the worker's poll(). After abort(), nothing more is reported for that endpoint.
  class Events {
   public:
    virtual void on_connected(std::uint64_t target_features) = 0;
    /// A reply, or a notice that the target sends unasked.
    virtual void on_message(const protocol::Control& message) = 0;
    /// The connection has failed or closed, or the target has sent something malformed.
    virtual void on_failure(const Error& error) = 0;

   protected:
    ~Events() = default;
  };

  struct Options {
    std::optional<Key> key;
    Duration connect_timeout;
    std::chrono::milliseconds timeout;
    std::chrono::milliseconds keep_alive;
    std::uint64_t features = 0;
  };

  explicit ControlConnection(Events& events) : events_(events) {}

  Result<> connect(fabric::Worker& worker, const std::string& target, const Options& options);
  /// Only while connected. Returns the request's sequence number, which its reply repeats.
  Result<std::uint32_t> send(protocol::Control request);
  void abort();
  /// Null before connect(), after abort(), and once the endpoint has closed.
  [[nodiscard]] fabric::Endpoint* endpoint() const { return endpoint_; }

 private:
  void on_connected(fabric::Endpoint& endpoint) override;
  void on_completion(fabric::Endpoint& endpoint, const fabric::Completion& completion) override;
  void on_message(fabric::Endpoint& endpoint, fabric::Message& message) override;
  void on_error(fabric::Endpoint& endpoint, const Error& error) override;
  void on_closed(fabric::Endpoint& endpoint) override;

  Events& events_;
  fabric::Endpoint* endpoint_ = nullptr;
  std::uint32_t sequence_ = 0;
  std::map<std::uint64_t, std::vector<std::byte>> payloads_;  // Of unfinished sends, by sequence.
};

}  // namespace farblock::initiator::native
