// Lends reserves of staging memory to sessions that stuck ones keep waiting, and gives back to the
// system what is no longer needed.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "os/thread/loop.h"
#include "target/share.h"

namespace farblock::target {

class QueueLink;

/// Thread: its worker's.
class Lender final : private os::Poller {
 public:
  /// Of 4 MiB each, on one worker.
  static constexpr std::size_t kMaxReserves = 64;

  /// The arguments must outlive it. `busy` holds every queue that waits for staging memory.
  Lender(Pool& common, const std::vector<QueueLink*>& busy, std::span<const fabric::Domain> domains,
         const LogCallback& sink)
      : common_(common), busy_(busy), domains_(domains), log_(sink) {}

  /// Without this it lends nothing.
  Result<> start(os::Loop& loop);
  /// A queue has to wait for staging memory.
  void alert() {
    if (timer_ && !due_) set_timer();
  }
  /// A queue has taken some.
  void note_use() {
    if (common_.can_shrink()) alert();
  }

 private:
  bool poll() override;
  void set_timer();
  void lend(QueueLink& queue);

  Pool& common_;
  const std::vector<QueueLink*>& busy_;
  const std::span<const fabric::Domain> domains_;
  const LogCallback& log_;
  std::optional<os::TimerFd> timer_;
  std::optional<TimePoint> due_;
  std::vector<std::shared_ptr<Share>> debtors_;
  bool complained_ = false;
};

}  // namespace farblock::target
