// An NVMe host that behaves like Linux with a mounted disk: it remembers nothing for the target,
// reconnects by itself, and sends a lost path's requests on another at once.
#pragma once

#include <map>

#include "simulation/nvme_path.h"

namespace farblock::simulation {

/// It must outlive the world's last run().
class NvmeHost {
 public:
  NvmeHost(Network& network, Model& model, Server& server);

  /// Has it make `count` more requests, as soon as it can.
  void request(std::size_t count);
  /// Has it finish its requests, unmount, disconnect every path in order, connect and mount again.
  void connect_anew();
  void stall_a_path();
  /// As after a timeout of which the target knows nothing yet.
  void drop_a_path();
  void kill();

  [[nodiscard]] Process& process() { return process_; }
  [[nodiscard]] bool ended() const { return !process_.alive(); }
  /// It has done all that it was asked to.
  [[nodiscard]] bool done() const;
  /// It has found the disk write-protected, or a write has failed for that reason.
  [[nodiscard]] bool is_shut_out() const { return mount_ == Mount::kReadOnly || is_fenced_; }

 private:
  enum class Mount : std::uint8_t { kNone, kReadOnly, kWritable, kLeaving };

  bool turn();
  void follow_mount();
  void begin_application();
  NvmePath* choose_path();
  void finish(Io& io, nvme::Status status, Bytes data);
  [[nodiscard]] bool all_paths_are(NvmePath::State state) const;

  World& world_;
  Model& model_;
  Process process_;
  NvmePath::Host shared_;
  std::deque<NvmePath> paths_;
  NvmePath* current_ = nullptr;
  Mount mount_ = Mount::kNone;
  std::map<std::uint64_t, Io*> in_flight_;  // By id.
  std::size_t wanted_ = 0;
  bool wants_to_connect_anew_ = false;
  bool is_flushing_ = false;
  bool is_fenced_ = false;
};

}  // namespace farblock::simulation
