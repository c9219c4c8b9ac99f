#include "target/pool/pool_jobs.h"

#include "os/error.h"
#include "os/thread/thread.h"
#include "target/pool/pool_policy.h"

namespace farblock::target {
namespace {

// Further commands wait for their turn.
constexpr std::size_t kMaxRunningCommands = 64;
constexpr std::size_t kMaxUnansweredCommands = 1024;
constexpr Duration kProgressInterval = std::chrono::milliseconds(250);

}  // namespace

void PoolJobs::submit(PoolCommand command, PoolCommands::Callbacks callbacks) {
  const std::lock_guard lock(mutex_);
  if (const Result<> admitted = admit(command, callbacks); !admitted) {
    return callbacks.done(fail(admitted.error()));
  }
  ++clients_;
  if (is_reporting_) return;
  is_reporting_ =
      os::run_in_background([self = shared_from_this()] { self->report_progress(); }).has_value();
}

// Takes its arguments only if it succeeds.
Result<> PoolJobs::admit(PoolCommand& command, PoolCommands::Callbacks& callbacks) {
  if (stop_.stop_requested()) return fail(Errc::kRefused, "the target is stopping");
  if (clients_ >= kMaxUnansweredCommands) {
    return fail(Errc::kNoResources, "the pool has {} commands to answer; repeat this one later",
                clients_);
  }
  if (const auto running = jobs_.find(command.name); running != jobs_.end()) {
    Job& job = running->second;
    if (!is_same_request(job.command, command)) {
      return fail(Errc::kBusy, "another `{}` of that name is running; repeat this one after it",
                  verb_of(job.command));
    }
    job.clients.push_back(std::move(callbacks));
    return {};
  }
  if (threads_ < kMaxRunningCommands) {
    FARBLOCK_TRY(os::run_in_background([self = shared_from_this()] { self->work(); }));
    ++threads_;
  }
  Job& job = jobs_[command.name];
  job.command = std::move(command);
  job.clients.push_back(std::move(callbacks));
  queued_.push_back(&job);
  return {};
}

std::vector<PoolStatus::Job> PoolJobs::status() const {
  const std::lock_guard lock(mutex_);
  std::vector<PoolStatus::Job> all;
  all.reserve(jobs_.size());
  for (const auto& [name, job] : jobs_) {
    all.push_back({verb_of(job.command), name, job.command.source, job.progress.done_bytes,
                   job.progress.total_bytes});
  }
  return all;
}

void PoolJobs::stop() {
  stop_.request_stop();
  const std::lock_guard lock(mutex_);
  for (Job* job : std::exchange(queued_, {})) {
    finish(*job, fail(Errc::kRefused, "the target is stopping"));
  }
}

bool PoolJobs::wait_until_idle(TimePoint deadline) {
  std::unique_lock lock(mutex_);
  return became_idle_.wait_until(lock, deadline, [this] { return jobs_.empty(); });
}

void PoolJobs::work() {
  std::unique_lock lock(mutex_);
  while (!queued_.empty()) {
    Job& job = *queued_.front();
    queued_.pop_front();
    lock.unlock();
    Result<PoolReply> reply = run_(job.command, job.progress, stop_.get_token());
    if (!reply && reply.error().code == Errc::kCancelled) {
      reply = fail(Errc::kCancelled, "the target is stopping; repeat the command when it is back");
    }
    lock.lock();
    finish(job, std::move(reply));
  }
  --threads_;
}

void PoolJobs::finish(Job& job, Result<PoolReply> reply) {
  for (const PoolCommands::Callbacks& client : job.clients) {
    client.done(reply);
    if (reply) reply->changed = false;
  }
  clients_ -= job.clients.size();
  jobs_.erase(jobs_.find(job.command.name));
  if (jobs_.empty()) became_idle_.notify_all();
}

// Runs only while there are commands, so an idle target has no timer.
void PoolJobs::report_progress() {
  std::unique_lock lock(mutex_);
  while (!became_idle_.wait_for(lock, kProgressInterval, [this] { return jobs_.empty(); })) {
    for (const auto& [name, job] : jobs_) {
      for (const PoolCommands::Callbacks& client : job.clients) {
        if (client.progress) client.progress(job.progress.done_bytes, job.progress.total_bytes);
      }
    }
  }
  is_reporting_ = false;
}

}  // namespace farblock::target
