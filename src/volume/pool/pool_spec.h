// Where a pool is, as users write it, and opening it.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "volume/pool/pool.h"

namespace farblock::volume {

struct PoolSpec {
  Kind kind = Kind::kFile;  ///< kFile for a folder, or kRbd.
  std::string path;         ///< The folder.
  RbdSpec rbd;              ///< With no image.

  bool operator==(const PoolSpec&) const = default;
};

/// Reads `dir:PATH` or `rbd:POOL[/NAMESPACE]`, with no options.
/// Errors: kInvalidArgument, with the right form.
Result<PoolSpec> parse_pool_source(std::string_view text);
/// The reverse of that.
std::string name_of(const PoolSpec& spec);

/// The rules for a volume's name in every kind of pool. Errors: kInvalidArgument, with the rule.
Result<> check_pool_name(std::string_view name);

/// Does not touch the storage, so it succeeds while that is away. `state_folder` may be empty.
Result<std::unique_ptr<Pool>> open_pool(const PoolSpec& spec, const std::string& state_folder,
                                        const LogCallback& log);

}  // namespace farblock::volume
