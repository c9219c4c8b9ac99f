// Large sends, from their offer until the receiver has taken them.
#pragma once

#include "fabric/core/control_frame_queue.h"
#include "fabric/core/progress_timer.h"
#include "fabric/core/slices.h"

namespace farblock::fabric::detail {

class Offers {
 public:
  struct Offered final : Lender {
    explicit Offered(Offers& offers) : owner(offers) {}
    void retain() override { ++users; }
    void release() override;
    [[nodiscard]] std::span<const Slice> slices() const override { return arguments.slices; }

    Offers& owner;
    Arguments arguments;
    Post post;
    std::uint64_t sequence = 0;
    std::uint64_t size_bytes = 0;
    std::uint64_t releases = 0;
    Stall stall;
    std::uint32_t users = 0;  // One is the receiver, until it says kTaken.
    std::uint32_t index = 0;
    bool in_use = false;
    bool sent = false;
    bool pulled = false;
    bool taken = false;
    bool has_slot = false;  // Of its own: its operation has left the queue.
  };

  explicit Offers(Connection& connection) : connection_(connection) {}

  [[nodiscard]] std::size_t count() const { return pool_.in_use(); }
  Offered& add(std::span<const Slice> slices, std::uint64_t size_bytes, const Post& post,
               std::uint64_t sequence);
  [[nodiscard]] wire::Offer describe(const Offered& offered) const;
  /// Null if there is none.
  [[nodiscard]] Offered* oldest() const;
  /// The operation `sequence` leaves the queue. If `offered` is still its offer, it keeps the slot.
  void take_slot(Offered& offered, std::uint64_t sequence);
  [[nodiscard]] std::size_t slots() const { return slots_; }

  /// False if the frame is malformed.
  bool on_frame(const wire::Prefix& prefix, Bytes fields);
  void deliver();
  void fail_all(Errc status);
  [[nodiscard]] bool uses_abandoned_memory() const;
  /// Of the oldest. The others are waiting their turn.
  [[nodiscard]] Duration stall(TimePoint now) const;

 private:
  void complete(Offered& offered, Errc status);

  Connection& connection_;
  Pool<Offered> pool_;
  Fifo<Offered*> finished_;
  std::size_t slots_ = 0;
};

}  // namespace farblock::fabric::detail
