// Makes and deletes a volume in a pool's folder, so that a kill leaves it whole or absent.
#pragma once

#include <memory>

#include "volume/pool/folder/open_folder.h"
#include "volume/pool/pool.h"

namespace farblock::volume {

/// See Pool::begin(). Blocks.
Result<std::unique_ptr<Draft>> begin_in_folder(OpenFolder folder, const PoolEntry& entry);

/// See Pool::remove(). The caller has checked that the file is a volume. Blocks.
Result<> remove_from_folder(OpenFolder folder, const std::string& name);

}  // namespace farblock::volume
