// Makes a snapshot of a file out of reflinks, piece by piece, while the file is being written.
#pragma once

#include <stop_token>

#include "export/snapshot/copy_file.h"
#include "export/snapshot/snapshot.h"

namespace farblock::exports::snapshots {

/// As copy_moment(), except that the caller checks the source afterwards. Returns false, and stores
/// nothing, if reflinks do not work from the source to `file`.
Result<bool> copy_by_reflinks(ExportedVolume& source, std::uint64_t size_bytes, CopyFile& file,
                              CopyProgress& progress, const std::stop_token& stop);

}  // namespace farblock::exports::snapshots
