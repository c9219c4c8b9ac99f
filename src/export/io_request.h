// A request as an IoExecutor and its front end share it.
#pragma once

#include <cstdint>

#include "export/exported_volume.h"
#include "export/staging/staging_quota.h"
#include "volume/volume.h"

namespace farblock::exports {

/// A front end derives its request type from this, and sets the operation, its flags and its range.
struct IoRequest : volume::Request {
  std::uint64_t failed_syncs = 0;  ///< The volume's count, for the response.
  /// Where the data is on this side. The transport may advance the offset as it moves the data.
  const MemoryRegistration* local = nullptr;
  std::uint64_t local_offset_bytes = 0;
  StagingQuota::Handle buffer = StagingQuota::kNoBuffer;
  iovec only_segment{};       ///< Storage for `segments`, if there is just one.
  bool cause_logged = false;  ///< The cause of its failure is in the log already.
};

}  // namespace farblock::exports
