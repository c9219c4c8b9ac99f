// Carries out one command on a pool.
#pragma once

#include <stop_token>

#include "export/snapshot/snapshot.h"
#include "target/pool/pool_catalog.h"

namespace farblock::target {

/// Thread: one, but not the control thread. Only one action at a time may have a volume's name.
struct PoolAction {
  volume::Pool& pool;
  PoolCatalog& catalog;
  OnDemandVolumes& volumes;
  const LogCallback& sink;
  const PoolCommand& command;  ///< It has passed PoolPolicy::check(), and its name is valid.
  exports::CopyProgress& progress;
  const std::stop_token& stop;

  /// Blocks until the change is durable and served, and logs it.
  Result<PoolReply> run();

 private:
  struct HeldSource {
    std::shared_ptr<exports::ExportedVolume> volume;
    std::optional<PoolPolicy::Source> facts;
  };

  Result<PoolReply> make();
  Result<PoolReply> remove();
  /// Returns nothing if the name is free.
  Result<std::optional<PoolReply>> find_earlier();
  /// Returns nothing if the command has no source, or none that its key may copy.
  Result<std::optional<OnDemandVolumes::Served>> find_source();
  /// The same, but returns which volume that is. See PoolSettings::origin_id.
  Result<std::optional<std::uint64_t>> identify_source();
  Result<HeldSource> hold_source();
  Result<> fill(const volume::PoolEntry& entry, const HeldSource& source);
  [[nodiscard]] bool is_configured() const;
  [[nodiscard]] std::string asker() const;
};

}  // namespace farblock::target
