// A Queue on a local volume: keeps the requests, and hands them to its session's present executor.
#pragma once

#include <atomic>
#include <future>
#include <memory>
#include <optional>

#include "initiator/recovery/session_state.h"
#include "local/executor.h"

namespace farblock::local {

/// Requests wait while the session is not attached, and are replayed if their executor is fenced.
/// It has no descriptor, and works only between join() and leave().
/// Thread: its worker's, but it is created and destroyed on another.
class alignas(kFalseSharingBytes) IoQueue final : public initiator::QueueBackend,
                                                  private initiator::QueueObserver {
 public:
  struct Context {
    std::shared_ptr<const void> owner;  ///< Keeps the next three alive.
    const DiskOptions& options;
    initiator::SessionState& state;
    initiator::FlushTracker& flush_tracker;
    const std::vector<std::unique_ptr<Worker>>& workers;
    int client_socket;  ///< See Source.
  };

  IoQueue(Context context, std::uint32_t depth);
  /// Waits, without limit, until the volume no longer uses the client's memory.
  ~IoQueue() override;

  /// Errors: kInvalidArgument if the loop is not that of one of the host's workers.
  Result<> join(os::Loop& loop, os::Poller& poller) override;
  void leave(os::Loop& loop) override;
  Errc start(const initiator::IoRequest& request) override;
  void submit() override;
  std::size_t poll(std::span<IoCompletion> out) override;
  [[nodiscard]] int fd() const override { return -1; }
  bool arm() override;
  std::size_t fail_inherited(std::span<IoCompletion> out) override {
    return requests_.fail_inherited(out);
  }

  // For the worker and the executor.
  [[nodiscard]] std::uint32_t depth() const { return requests_.slots().size(); }
  [[nodiscard]] int client_socket() const { return context_.client_socket; }
  void wake_poller() {
    if (poller_ != nullptr) worker_->loop().wake(*poller_);
  }
  void on_admitted(Executor& executor);
  void on_refused(const Error& cause);
  void on_response(QueuedRequest& request, Errc status, std::uint64_t failed_syncs);
  /// Requests wait for the volume's limits, which does not count towards the timeout.
  void on_limited() {
    context_.state.count_wait_notice();
    requests_.restart_deadlines();
  }
  /// The executor takes no more requests, and answers none.
  void on_closed();
  /// Replays or fails a request that has no answer, and whose memory nothing can touch any more.
  void take_back(QueuedRequest& request);

 private:
  void advance();
  void sync_session_state();
  void check_deadlines(TimePoint now);
  void fail_expired();
  void fail_session(Error cause);
  void report_failed_flushes();
  [[nodiscard]] bool has_sent_requests() const;

  void wake() override { worker_->wake_queue(number_); }
  [[nodiscard]] bool sleeps_through(TimePoint tick) const override;
  void poll_for_deregistration() override {}

  const Context context_;
  initiator::RequestTable<QueuedRequest> requests_;
  // kMaxSegments for each request. A request of one segment does not touch these pages.
  const std::unique_ptr<iovec[]> segment_lists_;
  // Returned by the last poll(). Its caller has passed them on before it polls or arms again.
  std::uint32_t failed_flushes_ = 0;

  Worker* worker_ = nullptr;
  std::uint64_t number_ = 0;
  os::Poller* poller_ = nullptr;
  Executor* executor_ = nullptr;  // Null unless it is open.
  bool awaits_executor_ = false;

  std::uint64_t change_count_ = 0;
  std::uint64_t path_version_ = 0;
  initiator::ActivePath path_;
  initiator::ActivePath executor_path_;  // The attach for which the last executor was requested.
  std::atomic<bool> slept_with_requests_{false};

  // Both are set if requests were on the volume at leave().
  std::optional<std::promise<void>> on_drained_;
  std::future<void> drained_;
};

}  // namespace farblock::local
