// A folder as a pool: each volume is the raw file of its name.
#pragma once

#include <memory>
#include <string>

#include "volume/pool/pool.h"

namespace farblock::volume {

/// Does not touch the folder. Each call opens it anew, so it may come, go and be unmounted.
std::unique_ptr<Pool> open_folder_pool(const std::string& path, const std::string& state_folder,
                                       const LogCallback& log);

/// Checks that the folder can be read, and that every settings file in it can. Changes nothing.
Result<> check_pool_folder(const std::string& path);

}  // namespace farblock::volume
