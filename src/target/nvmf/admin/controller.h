// The admin queue of one I/O or discovery controller, after Connect and authentication.
#pragma once

#include <chrono>
#include <cstdint>
#include <vector>

#include "block/io_stats.h"
#include "protocol/nvme/reply.h"
#include "target/nvmf/admin/description.h"
#include "target/nvmf/admin/features.h"
#include "target/nvmf/admin/notices.h"

namespace farblock::target::nvmf {

/// Reads no clock and makes no system call, so it can be simulated. Thread: one.
class Controller {
 public:
  /// No method may destroy the controller. on_reset() and on_shutdown() may call their `finish`
  /// function at once; otherwise only the controller's const methods may be called from here.
  class Owner {
   public:
    /// Answers a command from on_command(). Only Asynchronous Event Requests are answered later.
    virtual void complete(const nvme::Command& command, nvme::Reply reply) = 0;

    /// Asked only by an I/O controller.
    virtual NamespaceState namespace_state() = 0;
    virtual block::IoCounts io_counts() = 0;
    /// Asked only by a discovery controller: what this host may use, in a steady order.
    virtual std::vector<DiscoveryEntry> discovery_entries() = 0;
    /// These follow the others in the log.
    virtual PoolDiscovery pool_discovery() { return {}; }

    /// Restart the timer, with keep_alive_timeout(), which may have changed.
    virtual void on_keep_alive() = 0;
    /// The host is being sent the namespace's Identify data or its identifiers.
    virtual void on_namespace_identified() = 0;
    /// Close the I/O queues, and call finish_reset() when they are gone. The host may then enable
    /// the controller again, also after a shutdown. Only for an I/O controller.
    virtual void on_reset() = 0;
    /// Close the I/O queues, flush, and call finish_shutdown(). Only for an I/O controller.
    virtual void on_shutdown() = 0;

   protected:
    ~Owner() = default;
  };

  /// Does not call `owner`, which must outlive it.
  Controller(ControllerInfo info, Owner& owner);

  /// Takes every command of the admin queue but Connect and those of authentication.
  void on_command(const nvme::Command& command);
  /// Call it whenever the namespace's state or the discovery entries may have changed. It asks the
  /// owner, and tells the host if they differ from what the host could last see.
  void refresh();

  /// Asks for a command that the host can only have sent after this call. Call refresh() next. It
  /// counts once until a reset.
  void probe_host() { notices_.probe(); }
  [[nodiscard]] bool has_answered_probe() const { return notices_.has_answered_probe(); }
  [[nodiscard]] bool has_ana_notices() const {
    return Notices::can_probe(features_.enabled_events);
  }
  /// False for a host that has neither ANA notices nor keep-alives.
  [[nodiscard]] bool can_answer_probe() const {
    return has_ana_notices() || features_.keep_alive_ms != 0;
  }

  void finish_reset();
  /// If the flush has failed, the host sees a fatal status and a shutdown that never completes.
  void finish_shutdown(bool flushed);

  [[nodiscard]] const ControllerInfo& info() const { return info_; }
  /// Whether I/O queues may connect: it is enabled, and not being reset or shut down.
  [[nodiscard]] bool is_ready() const;
  /// I/O queues have the ids from 1 to this.
  [[nodiscard]] std::uint32_t io_queues() const { return features_.io_queues; }
  /// From now until a reset, the host cannot change io_queues().
  void on_io_queue_connected() { features_.io_queues_in_use = true; }
  /// Zero if the host wants no timer.
  [[nodiscard]] std::chrono::milliseconds keep_alive_timeout() const {
    return std::chrono::milliseconds(features_.keep_alive_ms);
  }

 private:
  enum class Shutdown : std::uint8_t { kNone, kStarted, kComplete, kFailed };

  nvme::Reply execute(const nvme::Command& command);
  [[nodiscard]] nvme::Reply get_property(const nvme::Command& command) const;
  nvme::Reply set_property(const nvme::Command& command);
  void configure(std::uint32_t value);
  void reset();
  [[nodiscard]] bool is_enabled() const;
  [[nodiscard]] std::uint32_t status() const;
  nvme::Reply identify(const nvme::Command& command);
  nvme::Reply get_log_page(const nvme::Command& command);
  std::vector<std::byte> log_page(std::uint8_t log_id, const nvme::Command& command);
  nvme::Reply abort(const nvme::Command& command);
  void look();
  void report_notices();

  const ControllerInfo info_;
  Owner& owner_;
  Features features_;
  Notices notices_;

  std::uint32_t configuration_ = 0;  // The property CC.
  Shutdown shutdown_ = Shutdown::kNone;
  bool awaits_reset_ = false;     // The owner has yet to call finish_reset().
  bool awaits_shutdown_ = false;  // The same for finish_shutdown().

  bool has_looked_ = false;  // The members below describe what the owner showed last.
  NamespaceState namespace_;
  bool namespace_changed_ = false;  // Since the host last read the list of changed namespaces.
  std::vector<DiscoveryEntry> discovery_;
  PoolDiscovery pool_discovery_;
  std::uint64_t change_count_ = 1;  // Of the ANA log page or the discovery log page.
};

}  // namespace farblock::target::nvmf
