// NVMe on the control thread: owns the queues and the controllers, and brings the two together.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "target/nvmf/control/association.h"
#include "target/nvmf/control/volume_finder.h"

namespace farblock::target::nvmf {

/// Reads no clock and makes no system call, so it can be simulated. Control describes its calls.
class ControlHandler final : public Control {
 public:
  explicit ControlHandler(ControlSetup setup) : context_(std::move(setup)) {}

  void add_port(const Port& port) override { context_.subsystems.add_port(port); }
  void set_access(const AccessConfig& access) override;
  TimePoint advance(TimePoint now) override;
  [[nodiscard]] const std::vector<Port>& ports() const override {
    return context_.subsystems.ports();
  }
  [[nodiscard]] std::string nqn_of(const std::string& volume) const override {
    return context_.subsystems.nqn_of(volume);
  }
  [[nodiscard]] std::set<ConnectionId> users_of(const Key& key) const override;

  void on_connected(ConnectionId id, const ConnectionInfo& info) override;
  void on_secured(ConnectionId id, const TlsPeer& peer) override;
  void on_command(ConnectionId id, const nvme::Command& command, Bytes data) override;
  void on_write_wanted(ConnectionId id) override;
  void on_closed(ConnectionId id, const std::string& cause) override;

 private:
  using ByPath = std::multimap<std::string, const Association*>;

  struct Entry {
    HostQueue queue;
    std::optional<ConnectionId> admin_queue;   // Of an I/O queue.
    std::unique_ptr<Association> association;  // Of an admin queue.
    ByPath::iterator by_path;                  // Only with `association`.
    bool closed = false;                       // Its association is still shutting down.
    std::unique_ptr<VolumeFinder> finder;      // Of an admin queue, until it has its association.
  };

  /// Returns null if there is none.
  Association* association_at(std::optional<ConnectionId> admin_queue);
  [[nodiscard]] bool expects_connection(const std::string& path) const;
  void find_volume(Entry& entry);
  void create_controller(Entry& entry, const Result<const exports::ExportedVolume*>& volume);
  void join_controller(Entry& entry);
  void erase(ConnectionId id);

  ControlContext context_;
  std::map<ConnectionId, Entry> entries_;
  ByPath by_path_;
  std::uint32_t discovery_controllers_ = 0;
  std::optional<std::uint64_t> revision_;  // Of the volumes. Empty after a change of the access.
};

}  // namespace farblock::target::nvmf
