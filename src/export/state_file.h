// What is remembered about a volume from one process to the next.
#pragma once

#include <cstdint>
#include <mutex>
#include <string>

#include "farblock/result.h"
#include "volume/spec.h"

namespace farblock::exports {

struct VolumeState {
  std::uint64_t generation = 0;
  std::uint64_t failed_syncs = 0;
  bool claimed = false;  ///< The writer of `generation` has not released the claim.
  std::string holder;    ///< That writer; see holder_of().
  std::string note;      ///< See History::note().

  bool operator==(const VolumeState&) const = default;
};

using volume::state_path;

/// Thread: any, and one save() at a time. Every call blocks.
class StateFile {
 public:
  explicit StateFile(std::string path) : path_(std::move(path)) {}

  /// A missing file gives the state of a new volume.
  [[nodiscard]] Result<VolumeState> load() const;
  /// Makes the file if there is none, so that save() needs no free space later. A failure is left
  /// for that save() to report.
  void reserve();
  /// Durable on return. A crash leaves the old state or the new.
  Result<> save(const VolumeState& state);
  /// Overwrites just that count, which needs no free space and waits for no disk. It outlives the
  /// process but not the host, whose restart changes the cache epoch anyway. No save() lowers it.
  Result<> note_failed_syncs(std::uint64_t count);

 private:
  Result<> save_in_place(VolumeState state);

  const std::string path_;
  std::mutex mutex_;  // Keeps a count from being written to a file that is being replaced.
  std::uint64_t noted_ = 0;
};

/// Differs after each restart of this host.
std::uint64_t boot_id();

}  // namespace farblock::exports
