// Sends too large to go inline. Each is offered to the receiver, which reads or pulls the payload.
#pragma once

#include "fabric/core/control_frame_queue.h"
#include "fabric/core/progress_timer.h"
#include "fabric/core/slices.h"

namespace farblock::fabric::detail {

class RendezvousSends {
 public:
  struct Send final : PinnedPayload {
    explicit Send(RendezvousSends& sends) : owner(sends) {}
    void retain() override { ++users; }
    void release() override;
    [[nodiscard]] std::span<const Slice> slices() const override { return arguments.slices; }

    RendezvousSends& owner;
    Arguments arguments;
    Post post;
    std::uint64_t sequence = 0;
    std::uint64_t size_bytes = 0;
    std::uint64_t releases = 0;
    ProgressTimer progress;
    std::uint32_t users = 0;  // The receiver counts as one until it sends kTaken.
    std::uint32_t index = 0;
    bool in_use = false;
    bool sent = false;
    bool pulled = false;
    bool taken = false;
    bool has_slot = false;  // Its operation has left the SendQueue, and it keeps the slot.
  };

  RendezvousSends(ConnectionState& connection, ControlFrameQueue& control_frames)
      : connection_(connection), control_frames_(control_frames) {}

  [[nodiscard]] std::size_t count() const { return pool_.in_use(); }
  Send& add(std::span<const Slice> slices, std::uint64_t size_bytes, const Post& post,
            std::uint64_t sequence);
  [[nodiscard]] wire::Offer describe(const Send& send) const;
  /// Null if there is none.
  [[nodiscard]] Send* oldest() const;
  /// Called as the operation `sequence` leaves the queue. Its send, if unfinished, keeps the slot.
  void take_slot(Send& send, std::uint64_t sequence);
  [[nodiscard]] std::size_t slots() const { return slots_; }

  /// Returns false if the frame is malformed.
  bool on_frame(const wire::Prefix& prefix, Bytes fields);
  void deliver() {
    while (!finished_.empty()) complete(*finished_.pop(), Errc::kOk);
  }
  void fail_all(Errc status);
  [[nodiscard]] bool uses_abandoned_memory() const;
  /// Looks only at the oldest send, because the others wait behind it.
  [[nodiscard]] Duration stalled_for(TimePoint now) const;

 private:
  void complete(Send& send, Errc status);

  ConnectionState& connection_;
  ControlFrameQueue& control_frames_;
  Pool<Send> pool_;
  Fifo<Send*> finished_;
  std::size_t slots_ = 0;
};

}  // namespace farblock::fabric::detail
