// One controller's life: its queues, its session, its keep-alive timer, its reset and its shutdown.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "target/nvmf/admin/controller.h"
#include "target/nvmf/control/host_queue.h"
#include "target/nvmf/control/volume_session.h"

namespace farblock::target::nvmf {

/// NVMe's word for what joins a host to a controller. Events take note, and make it due in
/// ControlContext::due. advance() then does what has become possible.
class Association final : private Controller::Owner {
 public:
  /// `admin` has asked for a decision, and must outlive this. `volume` is null for discovery.
  Association(ControlContext& context, HostQueue& admin, const exports::ExportedVolume* volume);

  [[nodiscard]] bool is_discovery() const { return controller_.info().is_discovery(); }
  /// Whether an I/O queue of that host belongs to this controller.
  [[nodiscard]] bool belongs_to(const Host& host) const;
  /// How many more I/O queues the host may be about to connect.
  [[nodiscard]] std::size_t missing_queues() const;
  /// Whether it may be destroyed, once its admin queue has closed.
  [[nodiscard]] bool is_over() const {
    return ended_ && session_.state() == VolumeSession::State::kNone;
  }

  void on_command(const nvme::Command& command);
  /// Decides on an I/O queue, now or later. It must stay valid until on_queue_closed().
  void add_queue(HostQueue& queue);
  void on_queue_closed(const HostQueue& queue);
  void on_write_wanted();
  /// Call it after a change of the volumes or the access. Ends a controller that no longer fits.
  void recheck();
  /// The same, if only the pool's volumes have changed.
  void recheck_pool();
  /// Closes every queue. A shutdown that has begun is still carried out.
  void end(const std::string& why);

  void advance(TimePoint now);

 private:
  void complete(const nvme::Command& command, nvme::Reply reply) override;
  NamespaceState namespace_state() override;
  block::IoCounts io_counts() override;
  std::vector<DiscoveryEntry> discovery_entries() override;
  PoolDiscovery pool_discovery() override;
  void on_keep_alive() override;
  void on_namespace_identified() override { session_.on_namespace_identified(); }
  void on_reset() override;
  void on_shutdown() override;

  [[nodiscard]] Result<> check_access() const;
  [[nodiscard]] std::uint64_t failed_syncs() const;
  void advance_session(TimePoint now);
  [[nodiscard]] ControlContext::HostOnVolume host_on_volume() const;
  void update_active_path();
  void begin_takeover(TimePoint now);
  void on_evicted();
  void advance_queues();
  void advance_takeover(TimePoint now);
  void advance_timer(TimePoint now);
  void close_io_queues();
  void wake() { context_.due.add(admin_.id()); }

  ControlContext& context_;
  HostQueue& admin_;
  const std::string volume_name_;
  const std::uint64_t volume_id_;
  Controller controller_;
  VolumeSession session_;
  std::map<std::uint16_t, HostQueue*> io_queues_;  // By queue id, until they have closed.

  bool wants_write_ = false;
  std::optional<TimePoint> takeover_by_;  // Set while a takeover waits for the active path to end.
  std::optional<TimePoint> probed_at_;    // Set while a takeover waits for the host's answer.
  bool took_over_early_ = false;          // It has an entry in ControlContext::early_takeovers.
  bool resetting_ = false;
  bool shutting_down_ = false;
  std::uint64_t failed_syncs_before_shutdown_ = 0;
  bool has_had_io_queues_ = false;
  bool evicted_ = false;  // It has lost its session for good. Only its admin queue is left.
  bool ended_ = false;
  bool restarts_timer_ = true;
  TimePoint expires_ = TimePoint::max();
};

}  // namespace farblock::target::nvmf
