// The record of a served file or block device: the file `storage-ID` in the state folder.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "farblock/result.h"
#include "volume/identity/change_stamp.h"

namespace farblock::volume {

struct StorageRecord {
  /// How far `stamp` can be trusted.
  enum class Phase : std::uint32_t {
    kClosed,   ///< No target can write. The stamp is exact, even after a reboot.
    kIdle,     ///< The stamp is exact, unless a power cut has lost a later record.
    kWriting,  ///< A target was writing at `saved_at`, so the stamp is only a lower bound.
    kChanged,  ///< Another process has written it, so it is no longer the same volume.
  };

  std::uint64_t identity = 0;
  std::uint64_t first_identity = 0;  ///< Clients may still remember it.
  std::uint64_t name_hash = 0;       ///< Of the volume that it was last served as.
  std::uint64_t earlier_name_hash = 0;
  std::uint64_t mount = 0;  ///< See mount_id_of(); 0 for a device.
  bool was_writable = false;
  Phase phase = Phase::kChanged;
  std::uint64_t boot = 0;  ///< See boot_id_hash().
  Duration saved_at{};     ///< See wall_time().
  ChangeStamp stamp;
  LastWrites last_writes;  ///< The next target trusts its hash only after Phase::kClosed.
  std::string path;        ///< Absolute, with its symbolic links as they were given.
  bool had_id = false;     ///< `identity` came from id=.
};

std::string record_path(const std::string& folder, std::uint64_t record_id);

/// Returns nothing if there is no record. A damaged one has Phase::kChanged and no identity.
/// Errors: those of reading; kUnsupported for a later release's format.
Result<std::optional<StorageRecord>> load_record(const std::string& path);

/// All readable records in `folder`, except the one at `except_path`.
std::vector<StorageRecord> load_records(const std::string& folder,
                                        const std::string& except_path = "");

/// Overwrites one record in place, which needs no free space once it exists. Thread: one at a time.
class RecordWriter {
 public:
  /// Failures are only logged. At worst the storage later counts as another volume.
  RecordWriter(std::string path, LogCallback sink);

  /// Blocks. The record then survives a crash of the process, but not yet of the host.
  void save(const StorageRecord& record);
  /// save() for the I/O path's threads. If the state folder hangs, it waits once, for a second.
  void save_without_hanging(const StorageRecord& record);
  /// Makes what was saved durable. Blocks.
  void sync();

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace farblock::volume
