// The device's side of a virtqueue, which trusts nothing that the driver writes.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "os/fd.h"
#include "virtio/ring/chain.h"
#include "virtio/ring/dirty_log.h"
#include "virtio/ring/in_flight.h"
#include "virtio/ring/signaller.h"

namespace farblock::virtio {

/// What a front end may change while a ring runs.
struct RingLinks {
  GuestMemory memory;
  std::shared_ptr<const os::Fd> kick;  ///< Never read: watch it for edges.
  std::shared_ptr<const os::Fd> call;  ///< May be null, as may all below.
  std::shared_ptr<const os::Fd> error;
  std::shared_ptr<const DirtyLog> log;
  std::optional<std::uint64_t> used_log_address;
  bool event_index = false;
  /// Memory that was removed may yet come back: a chain that lies outside `memory` waits.
  bool memory_in_flux = false;
};

struct RingSetup {
  std::uint32_t index = 0;
  Ring ring;
  std::uint16_t next_available = 0;
  RingJournal journal;
  RingLinks links;
};

/// Thread: one. Once made, it neither blocks nor allocates.
class DeviceRing {
 public:
  /// After an interrupted server, the chains that it left unfinished come first.
  DeviceRing(RingSetup setup, Signaller& signaller);

  /// The new memory must hold the ring, and every chain that is taken and not yet published.
  void relink(RingLinks links);
  [[nodiscard]] const RingLinks& links() const { return links_; }

  /// Once it is, nothing that was read from the guest's memory may be used, and nothing published.
  [[nodiscard]] bool damaged() const { return links_.memory.damaged() != nullptr; }

  /// The head of the next chain, which is loaded into `chain`.
  std::optional<std::uint16_t> take(Chain& chain);
  /// The driver sees it after publish().
  void complete(std::uint16_t head, std::uint32_t written_bytes);
  void publish() {
    if (!batch_.empty()) publish_batch();
  }

  /// Asks for a kick at the next chain; false if there is one already. take() ends this state.
  bool arm();
  /// From now on take() gives only the chains that an interrupted server left.
  void stop_taking() { taking_ = false; }
  /// Whether take() has given all that it will, and all of it is published.
  [[nodiscard]] bool drained() const { return !taking_ && unfinished_ == 0; }
  /// The position to go on from. Unless it is drained(), its journal is left for a successor.
  std::uint16_t close();

  /// Why the ring has stopped for good, the first time that it is asked after that; else null.
  const char* take_fault() { return std::exchange(fault_, nullptr); }

 private:
  std::optional<std::uint16_t> next_head();
  void mark_taken(std::uint16_t head);
  std::nullopt_t give_up(const char* why);
  void publish_batch();
  void want_kicks(bool wanted);
  void log_chain(std::uint16_t head);
  void log_used(std::size_t offset_bytes, std::size_t size_bytes) const;
  void signal(const std::shared_ptr<const os::Fd>& eventfd);

  Ring ring_;
  RingJournal journal_;
  RingLinks links_;
  Signaller& signaller_;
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
