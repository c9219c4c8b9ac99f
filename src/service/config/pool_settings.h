// A target's pool as users give it: --pool SPEC, or the keys of [pool].
#pragma once

#include <string>

#include "service/config/setting_table.h"
#include "target/access_config.h"
#include "volume/pool/pool_spec.h"

namespace farblock::service {

struct ConfiguredPool {
  volume::PoolSpec spec;
  std::vector<std::string> managers;
  volume::PoolSettings defaults;
  std::string location;  ///< Where it was given, for errors.
};

/// Reads dir:PATH or rbd:POOL[/NAMESPACE], and then options after commas.
Result<ConfiguredPool> read_pool(const Value& value);

// The errors of these three start with their location.

Result<ConfiguredPool> read_pool_table(const Value& table, const SettingTable& outer);
/// Fails if a list names a key that the target does not have, or if the keys have several
/// names and a volume beside the pool is open to them all.
Result<> check_pool_keys(const ConfiguredPool& pool, const target::AccessConfig& access);
/// The part of --check that looks at the pool's files. It changes nothing.
Result<> check_pool_files(const ConfiguredPool& pool);

}  // namespace farblock::service
