// The device's side of a virtqueue, which trusts nothing that the driver writes.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "os/signaller.h"
#include "virtio/ring/chain.h"
#include "virtio/ring/dirty_log.h"
#include "virtio/ring/in_flight.h"

namespace farblock::virtio {

/// What a front end may change while a ring runs.
struct RingResources {
  GuestMemory memory;
  std::shared_ptr<const os::Fd> kick;  ///< Never read: watch it for edges.
  std::shared_ptr<const os::Fd> call;  ///< May be null, as may all below.
  std::shared_ptr<const os::Fd> error;
  std::shared_ptr<const DirtyLog> log;
  std::optional<std::uint64_t> used_log_address;
  bool event_index = false;
  /// Removed memory may come back, so a chain that lies outside `memory` waits instead of failing.
  bool await_memory = false;
};

struct RingSetup {
  std::uint32_t index = 0;
  Ring ring;
  std::uint16_t next_available = 0;
  RingJournal journal;
  RingResources resources;
};

/// Thread: one. Taking, completing and publishing chains neither blocks nor allocates.
class DeviceRing {
 public:
  /// If the ring's last server died, take() first returns the chains that it left unfinished.
  DeviceRing(RingSetup setup, os::Signaller& signaller);

  /// The new memory must hold the ring, and every chain that is taken and not yet published.
  void update(RingResources resources);
  [[nodiscard]] const RingResources& resources() const { return resources_; }

  /// Whether a page of guest memory is missing. If so, use nothing read from it; publish nothing.
  [[nodiscard]] bool damaged() const { return resources_.memory.damaged() != nullptr; }

  /// Loads the next available chain into `chain`, and returns its head.
  std::optional<std::uint16_t> take(Chain& chain);
  /// Adds the chain to the used ring. The driver sees it after publish().
  void complete(std::uint16_t head, std::uint32_t written_bytes);
  void publish() {
    if (!batch_.empty()) publish_batch();
  }

  /// Asks the driver for a kick, until the next take(). Returns false if a chain is waiting.
  bool arm();
  /// From now on take() returns only the chains that a dead server left unfinished.
  void stop_taking() { taking_ = false; }
  /// Whether stop_taking() was called and every chain has been published.
  [[nodiscard]] bool drained() const { return !taking_ && unfinished_ == 0; }
  /// Returns the position to resume from. Unless drained(), it leaves the journal to a successor.
  std::uint16_t close();

  /// If the driver has broken the ring, returns the reason, once. Otherwise returns null.
  const char* take_fault() { return std::exchange(fault_, nullptr); }

 private:
  std::optional<std::uint16_t> next_head();
  void prefetch_chains() const;
  std::nullopt_t mark_broken(const char* why);
  void publish_batch();
  void want_kicks(bool wanted);
  void log_chain(std::uint16_t head);
  void log_used(std::size_t offset_bytes, std::size_t size_bytes) const;
  void signal(const std::shared_ptr<const os::Fd>& eventfd);

  Ring ring_;
  RingJournal journal_;
  RingResources resources_;
  os::Signaller& signaller_;
  std::uint16_t next_available_;
  std::uint16_t available_;  // As last read.
  std::uint16_t used_;
  std::uint32_t unfinished_ = 0;
  bool taking_ = true;
  bool armed_ = true;
  bool awaits_memory_ = false;
  const char* fault_ = nullptr;
  std::vector<std::uint8_t> in_use_;      // By head.
  std::vector<std::uint16_t> batch_;      // Completed, and not yet published.
  std::vector<std::uint16_t> recovered_;  // Newest first.
  std::unique_ptr<Chain> logged_chain_;
};

}  // namespace farblock::virtio
