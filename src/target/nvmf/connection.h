// The part of an NVMe queue's connection that is the same on every transport.
#pragma once

#include <memory>
#include <string>

#include "export/io_context.h"
#include "target/connection_limiter.h"
#include "target/nvmf/control.h"

namespace farblock::target::nvmf {

class Server;

/// The calls of an IoQueue that need not know its transport. IoExecutor describes most of them.
class IoPath {
 public:
  virtual ~IoPath() = default;

  /// For an NVM command that is neither a read nor a write.
  virtual void on_command(const nvme::Command& command, Bytes data) = 0;
  virtual void set_write_access(WriteAccess access) = 0;
  virtual bool advance() = 0;
  virtual bool stays_active() = 0;
  virtual void drain() = 0;
  virtual void close() = 0;
  virtual void on_transport_closed() = 0;
};

/// A transport derives from this. Once create_io() has been called, it gives reads and writes to
/// that IoQueue. It gathers the data of every other command, and calls on_command().
/// Thread: its server's.
class Connection {
 public:
  virtual ~Connection() = default;

  [[nodiscard]] ConnectionId id() const { return id_; }
  [[nodiscard]] const ConnectionInfo& info() const { return info_; }
  [[nodiscard]] Server& server() const { return server_; }

  /// Fences the queue and ends the connection. Only the first cause is kept.
  void close(std::string_view cause);
  /// The same, for a host that has broken the protocol.
  void close_for_violation(std::string_view why);

  /// Consumes one entry of the submission queue.
  nvme::Completion completion_for(Le16 command_id, nvme::Status status, std::uint64_t result = 0) {
    if (tells_head_ && ++head_ >= entries_) head_ = 0;
    return {result, head_, queue_id_, command_id,
            static_cast<std::uint16_t>(static_cast<unsigned>(status) << 1)};
  }

  /// For its IoQueue, which has stopped.
  void end_transport() {
    closing_ = true;
    abort();
  }

 protected:
  Connection(Server& server, ConnectionInfo info);

  /// Called once, after the server has taken the connection. An error closes it.
  virtual Result<> start() = 0;
  /// Ends the transport's connection, and has on_transport_closed() called later and soon, whatever
  /// the host does. It is called at most once.
  virtual void abort() = 0;
  /// Answers a command from on_command(). It cannot refuse, so a transport closes a connection that
  /// has more unsent replies than a queue has entries.
  virtual void send_reply(const nvme::Command& command, const nvme::Completion& completion,
                          std::vector<std::byte> data) = 0;
  /// Returns an IoQueue that this connection's reads and writes go to from now on.
  virtual std::unique_ptr<IoPath> create_io(const IoGrant& grant,
                                            std::shared_ptr<exports::StagingQuota> staging) = 0;

  [[nodiscard]] bool is_closing() const { return closing_; }
  /// False if the host has turned the submission queue's flow control off.
  [[nodiscard]] bool tells_head() const { return tells_head_; }
  void on_secured(TlsPeer peer);
  /// `data` has at most nvme::kMaxParameterBytes, and is valid during the call.
  void on_command(const nvme::Command& command, Bytes data);
  /// Call it once, when the transport uses no request's memory and holds no staging buffer. The
  /// server destroys the connection later.
  void on_transport_closed();

 private:
  friend Server;
  static constexpr std::uint16_t kNoHead = 0xffff;

  void complete(const nvme::Command& command, nvme::Reply reply);

  Server& server_;
  const ConnectionId id_;
  const ConnectionInfo info_;
  ConnectionLimiter::Slot slot_;
  std::unique_ptr<IoPath> io_;
  std::uint64_t session_ = 0;  // Of `io_`.
  std::string cause_;
  bool closing_ = false;
  bool tells_head_ = true;
  std::uint16_t queue_id_ = 0;
  std::uint16_t head_ = 0;
  std::uint32_t entries_ = 0;
  std::uint32_t unanswered_ = 0;  // By the control thread.
};

}  // namespace farblock::target::nvmf
