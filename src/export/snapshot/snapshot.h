// One moment of a volume that is in use: as a copy, or as a view that lasts while it is read.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <stop_token>

#include "export/exported_volume.h"
#include "volume/copy_destination.h"

namespace farblock::exports {

/// Thread: any may read it.
struct CopyProgress {
  std::atomic<std::uint64_t> done_bytes{0};
  std::atomic<std::uint64_t> total_bytes{0};
};

/// Fills `destination` with the first `size_bytes` of `source` as they were at one moment during
/// this call. It uses reflinks where it can, and skips holes. The source's writers go on, and none
/// fails because of it. Blocks until the copy is whole, but does not sync it.
/// Errors: kNoSpace; kCancelled; kIo; those of WriteGate::add().
Result<> copy_moment(const std::shared_ptr<ExportedVolume>& source, std::uint64_t size_bytes,
                     volume::CopyDestination& destination, CopyProgress& progress,
                     const std::stop_token& stop, const LogCallback& log);

/// Returns a read-only volume, with extents, that shows `source` as it was at one moment during
/// this call. It takes no time that grows with the volume, and nothing of it outlives the result
/// or the process. If it runs out of space its reads fail with kNoSpace, and the writers go on.
/// After any other failure they fail with kIo, and its damage() says why.
/// Blocks, and so may the result's destructor. `source` must outlive the result.
/// Errors: kNoResources if there are too many views; kNoSpace; kUnsupported; kCancelled; kBusy if
/// earlier changes do not end.
Result<std::shared_ptr<volume::Volume>> open_view(ExportedVolume& source, const LogCallback& log,
                                                  const std::stop_token& stop = {});

}  // namespace farblock::exports
