// The target's host: its disk, its state file, and a target that can be stopped and killed.
#pragma once

#include <deque>
#include <memory>

#include "export/state_file.h"
#include "simulation/disk.h"
#include "simulation/network.h"

namespace farblock::simulation {

struct NvmeWire;

inline constexpr const char* kTargetAddress = "tcp://@target";
inline constexpr std::chrono::milliseconds kControlTimeout = 400ms;

/// After each kind of end, a new target starts by itself.
class Server {
 public:
  /// A volume `in_pool` is closed whenever nobody uses it.
  Server(Network& network, Model& model, bool in_pool);
  ~Server();

  void pause();
  /// As by SIGKILL.
  void kill();
  /// As by SIGTERM: it has a while to finish the requests that it has taken.
  void stop();
  void cut_power();
  void grow();
  /// These three kill the target first. The outage outlasts a queue's patience, and ends with a
  /// slow disk.
  void long_outage();
  void lose_state();
  void restore_volume();

  /// Returns the target's process, or null if nothing listens.
  Process* accept_nvme(const std::shared_ptr<NvmeWire>& wire);

  [[nodiscard]] bool serving() const { return daemon_ != nullptr; }
  /// No session, queue or staged data is left.
  [[nodiscard]] bool empty() const;

  SimDisk disk;
  bool fails_next_save = false;

 private:
  class Daemon;

  void start();
  void end(bool tells_peers, std::optional<Duration> outage = {});

  World& world_;
  Network& network_;
  Model& model_;
  const bool in_pool_;
  std::uint64_t boot_ = 1;
  exports::VolumeState state_file_;
  std::deque<Process> processes_;
  std::unique_ptr<Daemon> daemon_;
};

}  // namespace farblock::simulation
