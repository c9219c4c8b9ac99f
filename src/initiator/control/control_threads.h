// The two threads that all of a process's disks share.
#pragma once

#include <atomic>
#include <memory>

#include "farblock/result.h"
#include "initiator/control/strand.h"
#include "os/thread/loop.h"

namespace farblock::initiator {

/// The *control loop* polls the connections and the timer. It never blocks, and never runs a
/// caller's code. Everything else runs in the sessions' strands. Thread: any but these two.
class ControlThreads final : private os::Poller {
 public:
  /// Starts the threads unless this process has them. They end with the last reference.
  static Result<std::shared_ptr<ControlThreads>> acquire();
  ControlThreads(std::unique_ptr<os::LoopThread> loop, std::shared_ptr<StrandPool> pool);
  ~ControlThreads() override;

  [[nodiscard]] os::LoopThread& loop_thread() const { return *loop_; }
  [[nodiscard]] std::shared_ptr<Strand> make_strand() const {
    return std::make_shared<Strand>(pool_);
  }
  /// Whether the caller runs on the control loop.
  static bool is_in_loop();

 private:
  bool poll() override;

  const std::shared_ptr<StrandPool> pool_;
  bool timer_seen_ = false;
  std::unique_ptr<os::LoopThread> loop_;
};

/// One session's share of the control threads. Copies name the same strand.
class ControlContext {
 public:
  static Result<ControlContext> create();

  [[nodiscard]] const std::shared_ptr<ControlThreads>& threads() const { return threads_; }
  [[nodiscard]] const std::shared_ptr<Strand>& strand() const { return strand_; }

  /// Wraps a caller's callback. A line that arises on the control loop is logged by the strand.
  /// With `always_post` every line is, for a source that logs under a lock that the loop needs.
  [[nodiscard]] LogCallback guard(LogCallback callback, bool always_post = false) const;
  /// For a session that cannot be made: logs the lines that wait for its strand, and ends that.
  void give_up() const;

  /// Takes a session whose destructor joins the strand. If its own log callback drops the last
  /// reference, another thread destroys it, and guarded callbacks are not called again.
  template <typename Session>
  std::shared_ptr<Session> own(Session* session) const {
    return {session, [strand = strand_, log = log_](Session* last) {
              if (!strand->is_current()) return delete last;
              log->muted = true;
              destroy_elsewhere(last, [last] { delete last; });
            }};
  }

 private:
  struct LogState {
    std::atomic<bool> muted{false};
    std::atomic<std::size_t> posted_lines{0};
  };

  explicit ControlContext(std::shared_ptr<ControlThreads> threads)
      : threads_(std::move(threads)), strand_(threads_->make_strand()) {}
  static void destroy_elsewhere(const void* session, os::Task destroy);

  std::shared_ptr<ControlThreads> threads_;
  std::shared_ptr<Strand> strand_;
  std::shared_ptr<LogState> log_ = std::make_shared<LogState>();
};

}  // namespace farblock::initiator
