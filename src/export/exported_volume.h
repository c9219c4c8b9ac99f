// A volume that is being served: the part that the control thread and all workers share.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "block/io_stats.h"
#include "export/limit/limiter.h"
#include "export/snapshot/space_loan.h"
#include "export/space_meter.h"
#include "export/state_file.h"
#include "export/write_gate.h"
#include "volume/volume.h"

namespace farblock::exports {

class FlushLedger;
class VolumeWatch;
struct VolumeStatus;

/// RAM volume or staging memory, as registered with the transports. The front ends derive from it.
struct MemoryRegistration {
  virtual ~MemoryRegistration() = default;

  std::span<std::byte> memory;
  bool pins_pages = false;  ///< A device holds on to the memory's pages.
};

/// Registers all of a RAM volume's memory, or staging memory if the volume is null. May block.
using RegisterMemory = std::function<Result<std::unique_ptr<MemoryRegistration>>(
    std::span<std::byte>, volume::Volume*)>;

/// Thread: any. Dropping the last reference closes the volume, which may block.
class ExportedVolume {
 public:
  struct Setup {
    std::string name;
    std::shared_ptr<volume::Volume> volume;
    std::string state_folder;        ///< Empty if the state does not outlive the process.
    VolumeState first_state;         ///< A state file replaces it.
    RegisterMemory register_memory;  ///< Optional. Called at the start and after each growth.
    std::size_t workers = 1;
    block::Limits limits;
  };

  /// The part of the volume that queues may use. It stays valid after the volume has grown.
  struct SizeSnapshot {
    std::uint64_t size_bytes = 0;
    std::unique_ptr<MemoryRegistration> memory;  ///< Null unless RegisterMemory was called.
  };

  /// Blocks.
  static Result<std::shared_ptr<ExportedVolume>> create(Setup setup);
  ExportedVolume(Setup setup, std::shared_ptr<StateFile> file);
  ~ExportedVolume() { space->stop(); }

  [[nodiscard]] const SizeSnapshot& size() const { return *size_.load(std::memory_order_acquire); }
  /// Takes a new snapshot if the volume has grown. Blocks, and can fail, only for a RAM volume.
  Result<> update_size();

  /// Includes those of earlier processes. It is part of the cache epoch.
  [[nodiscard]] std::uint64_t failed_syncs() const {
    return first_state.failed_syncs + volume->failed_syncs();
  }

  [[nodiscard]] block::IoStats& stats(std::size_t worker) { return stats_[worker]; }
  /// The sum over all workers.
  [[nodiscard]] block::IoCounts counts() const;
  /// Sets the requests in flight and the limits, and turns the state "serving" into "stalled".
  void describe_traffic(VolumeStatus& status) const;

  const std::uint64_t id;  ///< Unique in this process.
  const std::string name;
  const std::shared_ptr<volume::Volume> volume;
  const std::shared_ptr<StateFile> state_file;  ///< Null if the volume needs none.
  const VolumeState first_state;
  const std::string state_folder;
  const FilesystemId filesystem = filesystem_of(volume->regular_file());
  const std::shared_ptr<SpaceMeter> space = std::make_shared<SpaceMeter>(*volume);
  const std::shared_ptr<VolumeWatch> watch;
  WriteGate write_gate;
  Limiter limiter;

 private:
  const RegisterMemory register_memory_;
  std::vector<block::IoStats> stats_;
  std::mutex growing_;
  std::deque<SizeSnapshot> snapshots_;
  std::atomic<const SizeSnapshot*> size_{nullptr};
};

/// What one queue of a session may do, for as long as the queue lives.
struct QueueGrant {
  std::uint64_t session = 0;
  ExportedVolume* volume = nullptr;  ///< Valid until the queue is reported as closed.
  bool writable = false;
  std::string initiator;                 ///< Escaped for a log.
  std::shared_ptr<FlushLedger> flushes;  ///< For QueueFlushes. Only of a stateless client.
  /// If set, the queue reads this snapshot in place of the volume. Valid as long as `volume`.
  volume::Volume* view = nullptr;
};

}  // namespace farblock::exports
