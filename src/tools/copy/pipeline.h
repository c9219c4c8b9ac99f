// Moves chunks from a source to a destination. One thread reads and another writes, so that neither
// end waits for the other.
#pragma once

#include <functional>

#include "tools/copy/copy_end.h"

namespace farblock::tools {

/// Sees each chunk, in order. An error ends the run.
using ChunkHook = std::function<Result<>(const Chunk&)>;

struct PipelineResult {
  Result<> read;
  Result<> written;
};

/// `on_read` runs on the reader's thread, and `on_written` on the caller's. If reading fails, the
/// chunks before the failure are still written.
PipelineResult run_pipeline(CopySource& source, CopyDestination& destination,
                            const ChunkMemory& memory, const ChunkHook& on_read,
                            const ChunkHook& on_written);

/// Reads the source on the caller's thread, and writes nothing.
Result<> read_all(CopySource& source, const ChunkMemory& memory, const ChunkHook& on_read);

}  // namespace farblock::tools
