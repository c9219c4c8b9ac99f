// What targets remember of a file or a block device: a file `storage-KEY` in the state folder.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "farblock/result.h"
#include "volume/identity/stamp.h"

namespace farblock::volume {

struct StorageRecord {
  /// How far `stamp` can be trusted.
  enum class Phase : std::uint32_t {
    kClosed,   ///< No target can write. The stamp is exact, and so it is after a reboot.
    kIdle,     ///< The stamp is exact, unless a power cut has lost a later record.
    kWriting,  ///< A target was writing at `saved_at`, so the stamp is only a lower bound.
    kChanged,  ///< Someone else has written it: it is no longer the volume that it was.
  };

  std::uint64_t identity = 0;
  std::uint64_t first_identity = 0;  ///< Clients may still remember it.
  std::uint64_t name_hash = 0;       ///< Of the volume that it was last served as.
  std::uint64_t earlier_name_hash = 0;
  std::uint64_t mount = 0;  ///< See mount_key_of(); 0 for a device.
  bool was_writable = false;
  Phase phase = Phase::kChanged;
  std::uint64_t boot = 0;  ///< See boot_key().
  Duration saved_at{};     ///< See wall_time().
  Stamp stamp;
  LastWrites last_writes;  ///< The next target trusts its hash only after Phase::kClosed.
  std::string path;        ///< Absolute, with its symbolic links as they were given.
  bool had_id = false;     ///< `identity` came from id=.
};

std::string record_path(const std::string& folder, std::uint64_t key);

/// Nothing if there is none. A damaged one comes as Phase::kChanged, with no identity.
/// Errors: those of reading; kUnsupported for a later release's.
Result<std::optional<StorageRecord>> load_record(const std::string& path);

/// All of `folder` that can be read, but for the one at `except_path`.
std::vector<StorageRecord> load_records(const std::string& folder,
                                        const std::string& except_path = "");

/// Overwrites one record in place, which needs no free space once it exists. Thread: one at a time.
class RecordWriter {
 public:
  /// Failures go to `sink`: each can only make the storage count as another volume later.
  RecordWriter(std::string path, LogCallback sink);

  /// Outlives the process, but not yet the host. Blocks.
  void save(const StorageRecord& record);
  /// The same, for the I/O path's threads: it waits for a frozen state folder once, for a second.
  void save_without_hanging(const StorageRecord& record);
  /// Makes what was saved durable. Blocks.
  void sync();

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace farblock::volume
