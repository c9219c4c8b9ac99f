// A target's pool: serves what its storage holds, and takes commands.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "target/access_config.h"
#include "target/pool/on_demand_volumes.h"
#include "target/pool/pool_policy.h"
#include "target/volume_host.h"

namespace farblock::target {

class PoolCatalog;
class PoolJobs;
class PoolRefresher;

/// Thread: any. The calls that PoolCommands does not have may block, so they are not for the
/// control thread.
class PoolService final : public PoolCommands {
 public:
  /// What a reload did, in a few words for each item.
  struct Reloaded {
    std::vector<std::string> changes;
    std::vector<std::string> failures;
  };

  PoolService(std::shared_ptr<volume::Pool> pool, PoolConfig config, LogCallback log);
  ~PoolService() { halt(); }

  /// Applies the new settings, and reads the storage and the volumes' settings again.
  Reloaded reload(PoolConfig config, const std::stop_token& stop);

  // The rest is for the Target.

  /// Call it before start() too.
  void set_access(const AccessConfig& access);
  /// Offers the volumes. It fills in the functions of `setup`. Storage that is slow, or that was
  /// served before and now fails, does not stop it: that is read when a client asks.
  Result<> start(ControlThread& control, OnDemandVolumes::Setup setup);
  /// Sets `status.pool`, and the free space of the pool's volumes. Waits for 250 ms at most.
  void add_to(Status& status);
  /// Cancels the commands, and refuses new ones. It may be repeated.
  /// Errors: kTimedOut if one is still running at `deadline`.
  Result<> stop(TimePoint deadline);
  /// Waits without limit for the commands. The control thread is not used after it.
  void halt();

  void submit(PoolCommand command, Callbacks callbacks) override;
  void refresh(std::string name, std::function<void()> done) override;
  [[nodiscard]] std::string problem() const override;
  [[nodiscard]] bool is_manager(const std::string& key_name) const override;
  [[nodiscard]] std::optional<volume::PoolSpace> space() const override;

 private:
  Result<> scan_and_wait(Duration patience, const std::stop_token& stop);
  void warn_if_unmanaged() const;
  void warn_of_hidden(const std::vector<std::string>& names);

  const std::shared_ptr<volume::Pool> pool_;
  const LogCallback log_;
  // Threads that hang in the storage may keep these three alive.
  const std::shared_ptr<PoolCatalog> catalog_;
  const std::shared_ptr<PoolRefresher> refresher_;
  const std::shared_ptr<PoolJobs> jobs_;
  std::unique_ptr<OnDemandVolumes> volumes_;
  std::mutex policy_mutex_;
  PoolPolicy policy_;
  std::vector<std::string> hidden_;  // As last warned of.
};

}  // namespace farblock::target
