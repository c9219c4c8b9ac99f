// What a target's threads share: its volumes, and the names of its connections and sessions.
#pragma once

#include <atomic>
#include <compare>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "block/io_stats.h"
#include "farblock/fabric_memory.h"
#include "farblock/key.h"
#include "target/state_file.h"
#include "volume/volume.h"

namespace farblock::target {

/// Thread: any. Letting go of the last share of one may block.
class ExportedVolume {
 public:
  struct Setup {
    std::string name;
    std::shared_ptr<volume::Volume> volume;
    std::shared_ptr<StateFile> state_file;  ///< Null if its state does not outlive the process.
    VolumeState first_state;
    std::vector<fabric::Domain> domains;
    std::size_t workers = 1;
  };

  /// What queues may reach. Each stays valid for as long as the volume is served.
  struct Extent {
    std::uint64_t size_bytes = 0;
    std::vector<fabric::Region> regions;  ///< A RAM volume's memory, once for each domain.
  };

  /// Blocks.
  static Result<std::shared_ptr<ExportedVolume>> create(Setup setup);
  explicit ExportedVolume(Setup setup);

  [[nodiscard]] const Extent& extent() const { return *extent_.load(std::memory_order_acquire); }
  /// Has extent() follow the volume's size. Blocks, and can fail, only for a RAM volume.
  Result<> catch_up();

  /// The count in its cache epoch.
  [[nodiscard]] std::uint64_t failed_syncs() const {
    return first_state.failed_syncs + volume->failed_syncs();
  }

  [[nodiscard]] block::IoStats& tally(std::size_t worker) { return tallies_[worker]; }
  [[nodiscard]] block::IoCounts counts() const;

  const std::uint64_t id;  ///< No number is used twice.
  const std::string name;
  const std::shared_ptr<volume::Volume> volume;
  const std::shared_ptr<StateFile> state_file;
  const VolumeState first_state;

 private:
  const std::vector<fabric::Domain> domains_;
  std::vector<block::IoStats> tallies_;
  std::mutex growing_;
  std::deque<Extent> extents_;
  std::atomic<const Extent*> extent_{nullptr};
};

/// A connection, control or queue. No number is used twice.
struct ConnectionId {
  std::size_t worker = 0;
  std::uint64_t number = 0;

  // NOLINTNEXTLINE(modernize-use-nullptr): it objects to a 0 that the compiler writes.
  auto operator<=>(const ConnectionId&) const = default;
};

/// Who is at the other end of a connection.
struct Peer {
  std::string address;
  std::string transport;
  std::optional<Key> key;  ///< That it has proved to hold.
  std::string key_name;
};

/// What a queue may do, for as long as it lives.
struct Admission {
  std::uint64_t session = 0;
  ExportedVolume* volume = nullptr;
  bool writable = false;
  std::string initiator;  ///< Fit for a log.
};

}  // namespace farblock::target
