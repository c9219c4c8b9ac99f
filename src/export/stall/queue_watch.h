// Shows one queue's requests to its volume's VolumeWatch.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "export/exported_volume.h"
#include "export/io_context.h"

namespace farblock::exports {

/// Thread: its worker's.
class QueueWatch {
 public:
  /// `slots` must outlive it. Each has a RequestTrace named `trace`.
  template <typename Slot>
  QueueWatch(IoContext& context, const ExportedVolume& exported, const std::vector<Slot>& slots)
      : volume_(exported.watch),
        timer_(context.stall_timer),
        queue_{.storage = exported.volume.get(),
               .worker_index = context.worker_index,
               .mailbox = context.loop.mailbox()} {
    queue_.traces.reserve(slots.size());
    for (const Slot& slot : slots) queue_.traces.push_back(&slot.trace);
    volume_->add(queue_);
  }
  QueueWatch(const QueueWatch&) = delete;
  ~QueueWatch() { volume_->remove(queue_); }

  void on_arrival(RequestTrace& trace) {
    trace.in_flight.start();
    std::atomic_signal_fence(std::memory_order_seq_cst);
    if (!volume_->is_checked.load(std::memory_order_relaxed)) [[unlikely]] {
      if (timer_ != nullptr) timer_->add(volume_);
    }
  }

  [[nodiscard]] bool is_stalled() const { return volume_->is_stalled(); }

 private:
  const std::shared_ptr<VolumeWatch> volume_;
  StallTimer* const timer_;
  VolumeWatch::Queue queue_;
};

}  // namespace farblock::exports
