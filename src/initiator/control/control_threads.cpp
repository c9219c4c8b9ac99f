#include "initiator/control/control_threads.h"

#include <mutex>
#include <string>

#include "os/error.h"
#include "os/process/fork.h"

namespace farblock::initiator {
namespace {

// More lines than this are dropped while the strand is blocked.
constexpr std::size_t kMaxPostedLines = 4096;

thread_local bool in_control_loop = false;

struct RunningThreads {
  std::mutex mutex;
  std::weak_ptr<ControlThreads> threads;
};

}  // namespace

Result<std::shared_ptr<ControlThreads>> ControlThreads::acquire() {
  auto& running = os::per_process<RunningThreads>();
  const std::lock_guard lock(running.mutex);
  if (auto threads = running.threads.lock()) return threads;

  auto loop = os::LoopThread::start("fb-control-loop");
  FARBLOCK_TRY(loop);
  auto pool = StrandPool::start();
  FARBLOCK_TRY(pool);
  auto threads = std::make_shared<ControlThreads>(std::move(*loop), std::move(*pool));
  Result<> watched;
  threads->loop_->call([&] {
    in_control_loop = true;
    watched = threads->loop_->loop().watch(*threads, threads->pool_->fd());
  });
  FARBLOCK_TRY(watched);
  running.threads = threads;
  return threads;
}

ControlThreads::ControlThreads(std::unique_ptr<os::LoopThread> loop,
                               std::shared_ptr<StrandPool> pool)
    : pool_(std::move(pool)), loop_(std::move(loop)) {}

ControlThreads::~ControlThreads() {
  loop_.reset();
  pool_->stop();
}

bool ControlThreads::is_in_loop() { return in_control_loop; }

// The connections get a poll first, so a reply that came while the process was stopped is not late.
bool ControlThreads::poll() {
  if (!pool_->timer_is_due()) return false;
  timer_seen_ = !timer_seen_;
  if (!timer_seen_) pool_->on_timer();
  return true;
}

Result<ControlContext> ControlContext::create() {
  auto threads = ControlThreads::acquire();
  FARBLOCK_TRY(threads);
  return ControlContext(std::move(*threads));
}

LogCallback ControlContext::guard(LogCallback callback, bool always_post) const {
  if (!callback) return {};
  const auto deliver = [log = log_, sink = std::make_shared<LogCallback>(std::move(callback))](
                           LogLevel level, std::string_view line) {
    if (!log->muted) (*sink)(level, line);
  };
  return
      [log = log_, strand = strand_, deliver, always_post](LogLevel level, std::string_view line) {
        if (!always_post && !ControlThreads::is_in_loop()) return deliver(level, line);
        if (log->posted_lines >= kMaxPostedLines) return;
        ++log->posted_lines;
        strand->post([log, deliver, level, kept = std::string(line)] {
          --log->posted_lines;
          deliver(level, kept);
        });
      };
}

void ControlContext::give_up() const {
  strand_->start([](TimePoint /*now*/) { return std::nullopt; });
  strand_->join();
}

void ControlContext::destroy_elsewhere(const void* session, os::Task destroy) {
  // With no thread to spare, the session can only stay as it is.
  if (!os::run_in_background(std::move(destroy))) os::keep_for_ever(session);
}

}  // namespace farblock::initiator
