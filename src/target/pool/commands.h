// What a client may ask of a target's pool, with no wire format.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "block/limits.h"
#include "farblock/result.h"
#include "volume/pool/pool.h"

namespace farblock::target {

/// Its text comes from a peer, and is not checked yet.
struct PoolCommand {
  enum class Kind : std::uint8_t { kCreate, kSnapshot, kDelete };

  Kind kind = Kind::kCreate;
  std::string key_name;  ///< Of the client; empty if the target has no keys.
  std::string name;      ///< The volume to make or to delete.
  std::string source;    ///< kSnapshot: required. kCreate: the volume to clone, or empty.
  std::optional<std::uint64_t> size_bytes;  ///< kCreate. A clone may be larger than its source.
  std::optional<std::uint32_t> block_size_bytes;
  bool shared = false;
  bool direct = false;
  block::Limits limits;
  std::vector<std::string> readers;
  std::vector<std::string> writers;
  std::vector<std::string> hosts;
  bool force = false;  ///< kDelete: even if a writer that is not connected may come back.
  std::string client;  ///< Its address, for the log.

  bool operator==(const PoolCommand&) const = default;
};

struct PoolReply {
  bool changed = false;                     ///< False if an earlier command had done it already.
  std::optional<volume::PoolEntry> volume;  ///< Except for kDelete. It is served by now.
};

/// Thread: any. No call blocks.
class PoolCommands {
 public:
  /// These are called on other threads. A command goes on when its client has left.
  struct Callbacks {
    /// At least once a second while the command runs. Both numbers may be zero.
    std::function<void(std::uint64_t done_bytes, std::uint64_t total_bytes)> progress;
    std::function<void(Result<PoolReply>)> done;  ///< Once, and last.
  };

  virtual void submit(PoolCommand command, Callbacks callbacks) = 0;
  /// Brings the served volumes in step with the storage: that of this name, which is not checked
  /// yet, or all if it is empty. `done` is called once, on any thread, and within a few seconds
  /// even if the storage hangs.
  virtual void refresh(std::string name, std::function<void()> done) = 0;
  /// Why the storage could not be read at the last try, or empty.
  [[nodiscard]] virtual std::string problem() const = 0;
  /// On a target with no keys, everyone is.
  [[nodiscard]] virtual bool is_manager(const std::string& key_name) const = 0;
  /// As last measured, if it is known.
  [[nodiscard]] virtual std::optional<volume::PoolSpace> space() const = 0;

 protected:
  ~PoolCommands() = default;
};

}  // namespace farblock::target
