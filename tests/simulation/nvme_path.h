// One path of a simulated NVMe host: a controller, which it sets up again after each loss.
#pragma once

#include <functional>
#include <map>

#include "simulation/nvme_wire.h"
#include "simulation/server.h"

namespace farblock::simulation {

/// Like Linux, it answers any timeout by dropping all of its connections, and waits for nothing
/// that it has sent on them.
class NvmePath {
 public:
  enum class State : std::uint8_t { kDown, kConnecting, kLive, kShuttingDown, kRemoved };

  /// What the paths of one host share.
  struct Host {
    Network& network;
    Server& server;
    Process& process;
    std::string nqn;
    std::string subsystem_nqn;
    Application* application = nullptr;
    std::deque<Io*> unsent;  ///< A path that is lost puts its requests back here.
    std::function<void(Io&, nvme::Status, Bytes data)> on_done;
    bool loses_answers = false;  ///< Now and then a path breaks just before a failure arrives.
    bool was_refused = false;    ///< For good, so it does not reconnect.
    bool has_failed_shutdown = false;
  };

  NvmePath(Host& host, std::uint16_t port_id)
      : host_(host), world_(host.network.world), port_id_(port_id) {}

  /// Returns whether there was any work.
  bool poll();
  /// These two need a live path.
  void send(Io& io);
  void shut_down();
  /// For one that was removed.
  void add_again() { state_ = State::kDown; }
  /// Holds up all that the host sends on it, or all that it receives on the I/O queues.
  void stall(bool towards_target);
  void tear_down();
  /// The same, but the target is not told. What was sent arrives late, last on the admin queue.
  void abandon();

  [[nodiscard]] State state() const { return state_; }
  [[nodiscard]] bool is_live() const { return state_ == State::kLive; }
  [[nodiscard]] bool is_optimized() const { return optimized_; }
  [[nodiscard]] bool is_write_protected() const { return write_protected_; }

 private:
  using Then = std::function<void(const NvmeWire::Answer&)>;
  struct Pending {
    TimePoint deadline;
    Then then;
    Io* io;
  };
  struct Queue {
    std::shared_ptr<NvmeWire> wire;
    std::map<std::uint16_t, Pending> pending;
  };

  void submit(Queue& queue, nvme::Command command, std::vector<std::byte> data, Duration timeout,
              Then then, Io* io = nullptr);
  /// A failure of the command is the end of the controller.
  void ask(const nvme::Command& command, const Then& then);
  void connect_queue();
  void enable();
  void scan();
  void read_ana_log(const std::function<void()>& then);
  void request_event();
  void await_shutdown();
  void take(Queue& queue, const NvmeWire::Answer& answer);

  Host& host_;
  World& world_;
  const std::uint16_t port_id_;
  State state_ = State::kDown;
  std::deque<Queue> queues_;  // The first is the admin queue.
  std::size_t io_queues_ = 0;
  std::uint16_t controller_id_ = 0;
  std::uint16_t last_command_ = 0;
  TimePoint due_;  // Of the reconnect, or of the next keep-alive.
  bool broken_ = false;
  bool optimized_ = false;
  bool write_protected_ = false;
};

}  // namespace farblock::simulation
