// The way on which a session's control steps reach a control plane, and its replies come back.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>

#include "farblock/key.h"
#include "os/clock.h"
#include "protocol/native/control.h"

namespace farblock::initiator::native {

/// Holds at most one connection at a time. No call blocks. Thread: the session's strand.
class ControlLink {
 public:
  /// Never called from one of the link's own calls, nor for a connection that was aborted.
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

  virtual ~ControlLink() = default;

  virtual Result<> connect(const std::string& target, const Options& options, Events& events) = 0;
  /// Only while connected. Returns the request's sequence number, which its reply repeats.
  virtual Result<std::uint32_t> send(protocol::Control request) = 0;
  virtual void abort() = 0;
  /// Only while connected. The address that it has reached, if `target` may hold a host name.
  [[nodiscard]] virtual std::optional<std::string> numeric_address() const { return std::nullopt; }
};

}  // namespace farblock::initiator::native
