// NVMe over Fabrics on one worker: owns its connections, of both transports.
#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <vector>

#include "export/io_context.h"
#include "target/connection_limiter.h"
#include "target/nvmf/connection.h"
#include "target/nvmf/ports.h"
#include "target/nvmf/proof_line.h"

namespace farblock::target::nvmf {

/// Has an event applied later, on the control thread. Events keep their order.
using TellControl = std::function<void(std::function<void(Control&)>)>;

/// Thread: the worker's, unless a call says otherwise.
class Server {
 public:
  /// The first three arguments must outlive the server.
  Server(exports::IoContext& io_context, const Settings& target_settings,
         ConnectionLimiter& limiter, TellControl tell)
      : context(io_context),
        settings(target_settings),
        tell_control(std::move(tell)),
        limiter_(limiter) {}

  /// Creates a poll group for each transport.
  Result<> start(const Transports& transports);
  /// Closes every connection. Once none is left, it destroys the poll groups and returns true.
  bool try_to_stop();
  /// Advances the I/O queues that have work, and returns whether any made progress.
  bool advance();

  /// Any thread.
  [[nodiscard]] unsigned queue_count() const { return queue_count_.load(); }

  // For the transports.
  [[nodiscard]] PollGroup& poll_group(TransportType type) const {
    return *poll_groups_[static_cast<std::size_t>(type)];
  }
  /// Starts the connection, or closes it if the target has too many.
  void add(std::unique_ptr<Connection> added);

  // For the control thread's tasks. Control::Effects describes the first five.
  void complete(ConnectionId id, const nvme::Command& command, nvme::Reply reply);
  void count_under_key(ConnectionId id, const std::string& key_name);
  void start_io(ConnectionId id, const IoGrant& grant);
  void set_write_access(ConnectionId id, WriteAccess access);
  void close(ConnectionId id);
  void close_queues(std::uint64_t session);
  void close_all();
  /// Each I/O queue, also a later one, closes once it has answered the commands that it has taken.
  void drain();

  // For the connections. One that is retired is destroyed later.
  ConnectionId next_id() { return {context.worker_index, ++context.last_connection}; }
  void activate(IoPath& queue) { active_.push_back(&queue); }
  /// To Control::on_command().
  void pass_on(ConnectionId id, const nvme::Command& command, std::vector<std::byte> data);
  void retire(ConnectionId id);
  void count_refusal(Errc cause) { limiter_.count_refusal(cause); }

  exports::IoContext& context;
  const Settings& settings;
  const TellControl tell_control;

 private:
  /// What the I/O queues of one session share on this worker.
  struct Session {
    std::shared_ptr<exports::StagingQuota> staging;
    std::set<ConnectionId> queues;
  };

  /// Returns null if the connection is closing or gone.
  Connection* find_open(ConnectionId id);
  bool take_slot(Connection& connection, const std::string& key_name);
  void pass_on_next_proof();

  ConnectionLimiter& limiter_;
  std::array<std::unique_ptr<PollGroup>, kTransportTypes> poll_groups_;
  std::map<ConnectionId, std::unique_ptr<Connection>> connections_;
  std::map<std::uint64_t, Session> sessions_;
  std::vector<IoPath*> active_;
  ProofLine proofs_;
  bool draining_ = false;
  std::atomic<unsigned> queue_count_{0};
};

}  // namespace farblock::target::nvmf
