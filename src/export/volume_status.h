// What an operator is told about a volume. It holds no secret, and text from peers is escaped.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "block/io_stats.h"

namespace farblock::exports {

struct SessionStatus {
  std::string peer;       ///< Its address.
  std::string transport;  ///< "tcp", "shm", "rdma" or "ucx".
  std::string key;        ///< The name; empty if the target has no keys.
  std::string initiator;
  bool writable = false;
  std::uint64_t generation = 0;  ///< Of its claim; 0 if it has none.
  std::uint32_t queues = 0;
  /// "attaching", "attached", or "ending" while its last I/O is waited for.
  std::string state;
};

struct ClaimStatus {
  std::string key;
  std::string initiator;
  std::uint64_t generation = 0;
  bool connected = false;  ///< To this target. If not, the next writer may take the claim.
};

struct VolumeStatus {
  std::string name;
  /// "serving"; "opening", with no size yet; or "reopening" after another target shut this one out.
  std::string state;
  std::string cause;  ///< Why it is not serving, if that is known.
  std::uint64_t size_bytes = 0;
  std::uint32_t block_size_bytes = 0;
  bool read_only = false;
  bool shared = false;
  std::optional<ClaimStatus> claim;
  std::vector<SessionStatus> sessions;

  // Counted since the volume was added.
  block::IoCounts io;  ///< Latency is from a request's arrival until its response is posted.
  std::uint64_t attaches = 0;
  std::uint64_t reconnects = 0;  ///< Attaches of an initiator that had been attached before.
  std::uint64_t failed_syncs = 0;
};

}  // namespace farblock::exports
