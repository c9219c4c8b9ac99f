// A running bridge's disks and the volumes of the local ones, kept in step with its settings.
#pragma once

#include <atomic>
#include <memory>
#include <stop_token>
#include <string>
#include <vector>

#include "bridge/bridge.h"
#include "service/config/bridge_settings.h"
#include "service/daemon/reloader.h"
#include "service/daemon/volume_set.h"
#include "service/status.h"

namespace farblock::service {

/// Thread: one at a time, unless a call says otherwise.
class DiskSet {
 public:
  /// Borrows `invocation`.
  DiskSet(const Invocation& invocation, const LogCallback& sink)
      : invocation_(invocation), sink_(sink), volumes_(sink, "vhost:") {}

  /// Opens the local volumes, blocks the stop signals and starts the bridge.
  /// Even if it fails, it adds to `created` the files that it has made.
  Result<> start(const BridgeSettings& settings, CreatedFiles& created);
  /// After an error nothing has changed.
  Result<> update(BridgeSettings wanted, const ReloadRequest& request, Changes& changes);
  Result<> stop(Duration limit);

  /// Thread: any, after start().
  [[nodiscard]] BridgeStatus status() const;
  /// Grows the volume of a local disk, and returns its size. Thread: any, after start().
  Result<std::uint64_t> resize(const std::string& socket, std::uint64_t size_bytes,
                               const std::stop_token& stop);

 private:
  using Disks = std::vector<bridge::DiskSettings>;

  Result<> start_host(const std::string& state_folder, std::vector<target::NamedVolume> volumes);
  void keep_present_volumes(BridgeSettings& wanted, Changes& changes) const;
  Result<> add_new(const Disks& wanted);
  void commit(const Disks& wanted, Changes& changes);

  const Invocation& invocation_;
  LogCallback sink_;
  os::SocketAccess access_;
  std::unique_ptr<bridge::Bridge> bridge_;    // Outlives the threads of `volumes_`, which use it.
  std::atomic<local::Host*> host_ = nullptr;  // Null until the first local disk.
  VolumeSet volumes_;
  Disks disks_;                        // Those that run now.
  std::vector<VolumeSettings> local_;  // Their volumes, as last configured.
};

}  // namespace farblock::service
