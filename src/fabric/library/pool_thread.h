// A pool's worker with its thread, and the connections that other threads use through it.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>

#include "fabric/core/connection_state.h"
#include "farblock/fabric_pool.h"
#include "os/intrusive_list.h"
#include "os/process/fork.h"
#include "os/thread/loop.h"

namespace farblock::fabric::detail {

/// Polls one worker of a WorkerPool. Thread: any but its own, unless a call says otherwise.
class PoolThread final : private os::Poller {
 public:
  static Result<std::shared_ptr<PoolThread>> start(const Domain& domain,
                                                   std::optional<unsigned> cpu);
  PoolThread(std::unique_ptr<Worker> worker, os::EventFd doorbell)
      : worker_(std::move(worker)), doorbell_(std::move(doorbell)) {}

  /// Queues `call` for its connection. Lock-free, with a system call only if the thread sleeps.
  void submit(Pending& call);
  /// Runs `task` on the pool thread, after all calls submitted so far, and waits for it.
  void call(os::Task task);
  /// Pool thread: calls the connection's retry() when the worker has done something.
  void retry_later(os::IntrusiveList<PoolConnection>::Entry& connection) {
    backlogged_.add(connection);
  }
  /// Use it only on the pool thread.
  [[nodiscard]] Worker& worker() const { return *worker_; }
  /// Whether this is a child of fork(), which does not have the thread.
  [[nodiscard]] bool inherited() const { return process_.inherited(); }

 private:
  bool poll() override;
  bool arm() override;
  [[nodiscard]] bool awaits_answer() const override;
  bool take_calls();

  os::ProcessMark process_;
  std::unique_ptr<Worker> worker_;
  os::EventFd doorbell_;
  std::atomic<Pending*> submitted_{nullptr};  // Newest first.
  std::atomic<bool> asleep_{false};
  bool armed_ = false;
  os::IntrusiveList<PoolConnection> backlogged_;
  std::unique_ptr<os::LoopThread> loop_thread_;  // Last, so that it ends first.
};

/// The state behind a SharedEndpoint. Thread: any but its pool thread, unless a call says so.
class PoolConnection final : public Handler {
 public:
  using Begin = std::function<Result<Endpoint*>(Handler&)>;

  /// Runs `begin` on the pool thread, and waits until its endpoint is connected.
  static Result<std::unique_ptr<PoolConnection>> open(std::shared_ptr<PoolThread> thread,
                                                      const Begin& begin);
  explicit PoolConnection(std::shared_ptr<PoolThread> thread) : pool_thread_(std::move(thread)) {}
  ~PoolConnection() override;

  [[nodiscard]] PoolThread& thread() const { return *pool_thread_; }
  [[nodiscard]] bool inherited() const { return pool_thread_->inherited(); }
  /// Pool thread: posts `call`, now or when there is a slot.
  void start(Pending& call);
  /// Pool thread: posts the calls for which there are slots now.
  void retry() { drain(operations_); }
  void cancel(Pending& receive);
  void end(bool graceful);
  [[nodiscard]] std::optional<Error> error();

  PeerInfo peer;  ///< Set before open() returns.

 private:
  /// Calls that wait for a slot, oldest first.
  using Backlog = os::IntrusiveFifo<Pending, &Pending::next_>;

  /// A message that had found no receive when the peer closed.
  struct UnreceivedMessage {
    bool tagged;
    std::uint64_t tag;
    std::vector<std::byte> payload;
  };

  /// The failure of a silent operation, whose call had already returned. Its thread is not known,
  /// so the failure is reported once to every thread.
  struct SilentFailure {
    [[nodiscard]] Errc unreported_to(const void* thread) const {
      return std::ranges::count(reported_to, thread) != 0 ? Errc::kOk : status;
    }
    void mark_reported(const void* thread) {
      if (unreported_to(thread) != Errc::kOk) reported_to.push_back(thread);
    }

    Errc status = Errc::kOk;
    std::vector<const void*> reported_to;
  };

  void on_connected(Endpoint& endpoint) override;
  void on_completion(Endpoint& endpoint, const Completion& completion) override;
  void on_error(Endpoint& endpoint, const Error& error) override;
  void on_closed(Endpoint& endpoint) override;
  void drain(Backlog& backlog);
  void note_silent_failure(Operation operation, Errc status);
  Errc report_silent_failure(const Pending& call);
  void end_after_close(Pending& call);

  std::shared_ptr<PoolThread> pool_thread_;
  Endpoint* endpoint_ = nullptr;  // Pool thread only, like the backlogs. Null once closed.
  Backlog operations_;
  Backlog receives_;
  os::IntrusiveList<PoolConnection>::Entry backlogged_{this};
  std::deque<UnreceivedMessage> unreceived_;
  bool ended_by_us_ = false;
  SilentFailure any_failure_;   // Reported by a flush.
  SilentFailure read_failure_;  // Reported by a flush or a read.
  std::uint64_t refusals_ = 0;  // Silent calls that the endpoint refused.

  std::mutex mutex_;
  std::condition_variable changed_;
  bool connected_ = false;
  bool closed_ = false;
  std::optional<Error> error_;
};

}  // namespace farblock::fabric::detail
