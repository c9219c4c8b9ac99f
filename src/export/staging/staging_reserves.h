// Keeps stalled sessions, whose buffers cannot be taken back, from blocking the others.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "export/staging/staging_quota.h"
#include "os/intrusive_list.h"
#include "os/thread/loop.h"

namespace farblock::exports {

/// Grants a reserve to a session that others have blocked for a whole tick of its timer. It also
/// frees idle reserves and trims the worker's pool. Thread: the worker's.
class StagingReserves final : private os::Poller {
 public:
  /// For each worker. A reserve has 4 MiB.
  static constexpr std::size_t kMaxReserves = 64;

  /// One queue's use of its session's quota.
  struct Client {
    void stop_waiting() {
      entry.unlink();
      overdue = false;
    }

    std::shared_ptr<StagingQuota> quota;
    std::size_t awaited_bytes = 0;
    bool overdue = false;  ///< It was waiting for the same buffer at the last tick.
    os::IntrusiveList<Client>::Entry entry{this};
  };

  /// `common` and `sink` must outlive it. `on_granted` is to have the waiting queues try again.
  StagingReserves(StagingPool& common, RegisterMemory register_memory, const LogCallback& sink,
                  std::function<void()> on_granted)
      : common_(common),
        register_memory_(std::move(register_memory)),
        log_(sink),
        on_granted_(std::move(on_granted)) {}

  /// Without this call it does nothing.
  Result<> start(os::Loop& loop);
  /// The client's oldest request waits for a buffer, until Client::stop_waiting().
  void wait(Client& client, std::size_t size_bytes);
  /// Call this after each allocation.
  void on_allocated() {
    if (common_.can_trim()) start_timer();
  }

 private:
  bool poll() override;
  void start_timer() {
    if (!timer_ || due_) return;
    due_ = os::now() + kTick;
    timer_->start_once(kTick);
  }
  void grant(const std::shared_ptr<StagingQuota>& quota);

  static constexpr Duration kTick = std::chrono::milliseconds(50);
  static constexpr unsigned kTicksUntilIdle = 20;

  StagingPool& common_;
  const RegisterMemory register_memory_;
  const LogCallback& log_;
  const std::function<void()> on_granted_;
  std::optional<os::TimerFd> timer_;
  std::optional<TimePoint> due_;  // The timer runs only while there may be work.
  os::IntrusiveList<Client> waiting_;
  std::vector<std::shared_ptr<StagingQuota>> holders_;
  bool warned_ = false;
};

}  // namespace farblock::exports
