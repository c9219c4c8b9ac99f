// The I/O path: moves requests from a disk's rings to a queue of its volume, and answers back.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "bridge/bounce_buffer.h"
#include "bridge/disk_attachment.h"
#include "bridge/worker.h"
#include "virtio/blk/request.h"
#include "virtio/ring/device_ring.h"

namespace farblock::bridge {

/// What the disk's thread has decided.
struct Rules {
  std::uint64_t size_bytes = 0;
  bool write_through = false;
  /// The disk's thread wants to hear of a flush.
  bool awaits_flush = false;
  bool claimed = false;
  /// Without the claim, a write fails until then. After it, a write waits for new rules.
  TimePoint refuse_writes_until;
  /// Nothing more goes to the queue.
  bool paused = false;
};

/// Serves all the rings that one disk has on one worker, through one queue.
/// Thread: the worker's, but it is made and destroyed on the disk's.
class Relay final : public os::Poller {
 public:
  /// The backing's news() is signalled when wants_claim() or saw_flush() becomes true, when the
  /// guest's memory is found damaged, and while a ring halts or the relay is paused, whenever a
  /// request has ended.
  Relay(Worker& worker, const Backing& backing, Queue queue, std::uint32_t queue_depth);

  Result<> join();
  /// When it has no ring.
  void leave();
  void set_rules(const Rules& rules);
  /// From now on all data goes through `buffer`. At most once.
  void copy_through(std::unique_ptr<BounceBuffer> buffer) { bounce_ = std::move(buffer); }
  [[nodiscard]] bool copies() const { return bounce_ != nullptr; }

  Result<> add_ring(virtio::RingSetup setup);
  Result<> relink_ring(std::uint32_t index, virtio::RingLinks links);
  /// Takes no more from the ring. Once its requests have ended, removes it and gives its position.
  /// If the guest's memory is damaged it does so at once, and leaves them in the ring's journal.
  std::optional<std::uint16_t> halt_ring(std::uint32_t index);

  [[nodiscard]] bool wants_claim() const { return wants_claim_; }
  [[nodiscard]] bool saw_flush() const { return saw_flush_; }
  [[nodiscard]] bool queue_is_empty() const { return parts_in_queue_ == 0; }
  [[nodiscard]] std::uint64_t operations() const { return operations_; }
  [[nodiscard]] fabric::Counters counters() const { return initiator::counters_of(queue_); }

  bool poll() override;
  bool arm() override;
  [[nodiscard]] bool awaits_answer() const override { return !queue_is_empty(); }

 private:
  struct ServedRing;
  /// A guest's request, which is several parts if the volume's limits are lower than the guest's.
  struct Slot {
    ServedRing* ring;
    std::byte* status_byte;
    std::uint64_t offset_bytes;
    std::uint64_t size_bytes;
    TimePoint started;  // If it is one of those that are timed.
    std::uint32_t written_bytes;
    std::uint32_t parts;  // In the queue, and one more while others may follow.
    virtio::blk::Type type;
    Errc result;
  };
  struct Objection {
    Errc cause = Errc::kOk;
    const char* why = nullptr;
  };
  struct ServedRing {
    std::uint32_t index;
    virtio::DeviceRing ring;
    std::vector<Slot> slots;  // By head.
  };

  std::vector<std::unique_ptr<ServedRing>>::iterator find(std::uint32_t index);
  /// Once it has said true, the relay starts and answers nothing more.
  bool sees_damage() { return damaged_ || (os::any_damage() && look_for_damage()); }
  bool look_for_damage();
  bool take_completions();
  bool take_requests();
  bool take_from(ServedRing& served);
  [[nodiscard]] Objection objection() const;
  bool advance_current();
  Errc start_part();
  Errc start_transfer(std::uint64_t tag);
  Errc start_copied_transfer(std::uint64_t tag);
  void refuse(Slot& slot, Errc cause, std::string_view why);
  void end_part(Slot& slot);
  void count(const Slot& slot);
  void complain(const Slot& slot, std::string_view why);

  Worker& worker_;
  const Backing& backing_;
  const DiskInfo info_;
  const std::string serial_;
  std::unique_ptr<BounceBuffer> bounce_;  // Outlives the queue, whose requests borrow it.
  Queue queue_;
  const std::uint32_t queue_depth_;
  const os::EventFd& news_;
  block::IoStats& tally_;
  block::LatencySampler sampler_;
  Rules rules_;
  std::vector<std::unique_ptr<ServedRing>> rings_;
  std::size_t next_ring_ = 0;
  std::size_t parts_in_queue_ = 0;
  std::uint64_t operations_ = 0;
  bool armed_ = true;
  bool halting_ = false;
  bool damaged_ = false;
  bool wants_claim_ = false;
  bool saw_flush_ = false;
  TimePoint complaints_since_;
  std::uint64_t complaints_ = 0;

  // The request of which a part has yet to go to the queue; the rings wait for it.
  Slot* current_ = nullptr;
  virtio::blk::Request request_;
  std::vector<Segment> segments_;
  virtio::Chain chain_;
};

}  // namespace farblock::bridge
