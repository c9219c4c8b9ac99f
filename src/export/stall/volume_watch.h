// Looks at the requests of a volume's queues from outside: how many, how old, and which are stuck.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "export/stall/request_trace.h"
#include "export/volume_status.h"

namespace farblock::os {
class Mailbox;
}

namespace farblock::exports {

/// It may outlive its volume. Thread: any.
class VolumeWatch {
 public:
  /// A volume is stalled once a request has been in its storage for this long. It has recovered
  /// when none has been there for half as long.
  static constexpr Duration kStallAfter = std::chrono::seconds(5);

  struct Queue {
    const volume::Volume* storage = nullptr;
    std::vector<const RequestTrace*> traces;
    std::size_t worker_index = 0;
    std::shared_ptr<os::Mailbox> mailbox;  ///< The worker's.

    // For the watch: a task that shows whether the worker still runs.
    std::shared_ptr<std::atomic<bool>> ping_pending;
    TimePoint pinged_at;
  };

  /// Work on another thread that a client waits for. It counts as a request in the storage.
  struct Job {
    std::string what;  ///< Such as "a reader's snapshot".
    std::string storage;
    TimePoint began;
  };

  explicit VolumeWatch(std::string name) : name_(std::move(name)) {}

  /// The queue, and all that it points at, must last until remove().
  void add(Queue& queue);
  void remove(Queue& queue);
  /// Watches the job until the result is destroyed. Call StallTimer::add() afterwards.
  [[nodiscard]] std::shared_ptr<const Job> add(Job job);

  /// Sets `in_flight` and `oldest_request`, and turns the state "serving" into "stalled".
  void describe(VolumeStatus& status, TimePoint now);
  [[nodiscard]] bool is_stalled() const { return stalled_.load(std::memory_order_relaxed); }
  /// Logs the start or the end of a stall. Returns whether any request or job is in flight.
  bool check(TimePoint now, const LogCallback& sink);

  /// StallTimer checks it regularly. If not, the next request has to call StallTimer::add().
  std::atomic<bool> is_checked{false};

 private:
  struct Findings {
    std::uint64_t in_flight = 0;
    Duration oldest{};
    Duration stuck_for{};  // The longest wait that the target or its storage is to blame for.
    std::string cause;     // Set if that is half of kStallAfter or more.
  };

  Findings look(TimePoint now);

  const std::string name_;
  std::atomic<bool> stalled_{false};
  std::mutex mutex_;
  std::vector<Queue*> queues_;
  std::vector<std::weak_ptr<const Job>> jobs_;
  TimePoint stuck_since_;
};

}  // namespace farblock::exports
