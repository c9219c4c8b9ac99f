// The subsystems of a target: which NQN means which volume, and what discovery shows a host.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "export/export_table.h"
#include "target/nvmf/admin/description.h"
#include "target/nvmf/control/admission.h"

namespace farblock::target::nvmf {

class Subsystems {
 public:
  /// The first two arguments must outlive it.
  Subsystems(const exports::ExportTable& volumes, const Admission& admission, LogCallback log)
      : volumes_(volumes), admission_(admission), log_(std::move(log)) {}

  /// Call it after a change of the configured volumes or the access, before any other call. A
  /// pool's volume needs none, as its id gives its NQN.
  void update();

  void add_port(const Port& port) { ports_.push_back(port); }
  [[nodiscard]] const std::vector<Port>& ports() const { return ports_; }
  [[nodiscard]] const Port& port_of(const Host& host) const;

  /// See Control::nqn_of().
  [[nodiscard]] std::string nqn_of(const std::string& volume) const;
  /// Null if the NQN means no open volume. It is valid until the next SessionTable::advance().
  [[nodiscard]] const exports::ExportedVolume* volume_of(const std::string& nqn) const;

  /// Whether the host must prove a key before it learns anything of the subsystem that it names.
  [[nodiscard]] bool asks_for_key(const Host& host) const;
  /// The name of the volume that the host has asked for. The messages are only for the operator.
  /// Errors: kRefused if it may be a configured volume that is not open yet; kNotFound;
  /// kAccessDenied.
  [[nodiscard]] Result<std::string> find(const Host& host) const;
  [[nodiscard]] std::vector<DiscoveryEntry> discovery_entries(const Host& host) const;
  [[nodiscard]] PoolDiscovery pool_discovery(const Host& host) const;
  /// Whether Offers::changes() may have changed that.
  [[nodiscard]] bool has_pool_changed_for(const Host& host) const;

 private:
  /// Null if the NQN means no volume, or a configured one that is not open.
  [[nodiscard]] const std::string* name_of(const std::string& nqn) const;
  /// Whether no other volume has its NQN.
  [[nodiscard]] bool owns_nqn(const volume::PoolEntry& entry) const;
  /// One for each port that the host can reach, with the discovery service as its subsystem.
  [[nodiscard]] std::vector<DiscoveryEntry> ways_for(const Host& host) const;
  /// A volume that is not open, is the host's to use and may turn out to have the NQN. Or null.
  [[nodiscard]] const std::string* find_opening(const Host& host) const;

  const exports::ExportTable& volumes_;
  const Admission& admission_;
  const LogCallback log_;
  std::vector<Port> ports_;
  std::map<std::string, const exports::ExportedVolume*> volume_by_nqn_;
  std::map<std::string, std::string> nqn_by_name_;
  std::set<std::uint64_t> taken_ids_;  // The pool's ids whose NQN a configured volume has.
  std::vector<std::string> opening_;
  std::set<std::uint64_t> left_out_;  // The ids of volumes whose NQN another one has.
};

}  // namespace farblock::target::nvmf
