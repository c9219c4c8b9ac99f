// What a target's settings say about its pool, and the rules that follow for commands.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "export/acl.h"
#include "target/pool/commands.h"
#include "volume/pool/pool.h"

namespace farblock::target {

/// All that a reload can change.
struct PoolConfig {
  std::vector<std::string> managers;  ///< Names of keys.
  /// For new volumes, and for those that other programs have made. Only its block size, `direct`,
  /// limits, readers and writers count.
  volume::PoolSettings defaults;
  // What the target uses otherwise, and which is therefore no volume of the pool.
  std::vector<std::string> excluded_files;
  std::set<std::string> excluded_names;
  std::vector<std::string> configured_names;  ///< Sorted. They hide the pool's volumes.
};

/// Reads no storage.
struct PoolPolicy {
  /// The volume that a command copies.
  struct Source {
    std::uint64_t size_bytes = 0;
    std::uint32_t block_size_bytes = 0;
    exports::Rights rights;
    std::vector<std::string> hosts;
    std::uint64_t id = 0;  ///< See PoolSettings::origin_id.
  };

  PoolConfig config;
  std::set<std::string> key_names;
  bool insecure = false;
  std::map<std::string, std::vector<std::string>> configured_hosts;  ///< By the volume's name.

  [[nodiscard]] bool is_manager(const std::string& key_name) const;
  /// Checks the client's right and all that the command says, except the names of volumes.
  /// Errors: kAccessDenied; kInvalidArgument.
  [[nodiscard]] Result<> check(const PoolCommand& command) const;
  /// The volume that a checked command makes, with no id yet. Errors: kInvalidArgument.
  [[nodiscard]] Result<volume::PoolEntry> plan(const PoolCommand& command,
                                               const std::optional<Source>& source) const;
  /// The settings under which a stored volume is served.
  [[nodiscard]] volume::PoolSettings settings_of(const volume::PoolEntry& stored) const;
};

/// Succeeds if an earlier run of the command may have made `stored`. What the command leaves to the
/// pool's defaults is not compared, since those may have changed. `source_id` is that of the
/// volume that has the source's name now, if any has. Errors: kBusy, saying how not.
Result<> check_repeat(const PoolCommand& command, const volume::PoolEntry& stored,
                      std::optional<std::uint64_t> source_id);

/// Whether the two commands would do the same.
bool is_same_request(const PoolCommand& one, const PoolCommand& other);

/// "create", "snapshot" or "delete".
const char* verb_of(const PoolCommand& command);

}  // namespace farblock::target
