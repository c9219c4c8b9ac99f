// Copies a volume that does not change, such as a view, to any destination.
#pragma once

#include <functional>
#include <stop_token>

#include "export/snapshot/copy_file.h"
#include "export/snapshot/range.h"
#include "export/snapshot/snapshot.h"

namespace farblock::exports::snapshots {

struct PlainCopy {
  volume::Volume& moment;
  const ExportedVolume& live;  ///< The copy yields to its writers.
  std::uint64_t size_bytes;
  volume::CopyDestination& destination;
  CopyProgress& progress;
  /// Optional. Gets ranges of whole steps that will not be read again, on any thread.
  std::function<void(Range)> on_read{};
};

/// Blocks. It skips holes and zeros, and has several reads and writes in flight.
/// `file` has the destination's descriptor, if there is one.
Result<> run(const PlainCopy& copy, CopyFile& file, const std::stop_token& stop);

}  // namespace farblock::exports::snapshots
