// What an operator is told about a volume. It holds no secret, and text from peers is escaped.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "block/io_stats.h"
#include "block/limits.h"
#include "export/session.h"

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
  bool uses_old_key = false;  ///< Its key's name has a newer key too.
  bool reads_snapshot = false;
  std::optional<ConnectionId> connection;
};

struct ClaimStatus {
  std::string key;
  std::string initiator;
  std::uint64_t generation = 0;
  bool connected = false;  ///< To this target. If not, the next writer may take the claim.
};

struct VolumeStatus {
  std::string name;
  /// "serving"; "stalled" while a request is slow in the storage; "opening", with no size yet; or
  /// "reopening" after another target shut this one out.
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

  std::uint64_t in_flight = 0;  ///< Requests that have arrived and are not answered yet.
  Duration oldest_request{};    ///< The age of the oldest of them.
  block::Limits limits;
  std::uint64_t delayed = 0;  ///< Requests that have had to wait for the limits.

  // As last measured, if they are known.
  std::optional<std::uint64_t> used_bytes;
  std::optional<std::uint64_t> free_bytes;

  bool in_pool = false;
  bool is_open = true;        ///< A pool's volume is open only while it is used.
  std::uint64_t pool_id = 0;  ///< It gives the NQN of a pool's volume. 0 if that has none.
};

}  // namespace farblock::exports
