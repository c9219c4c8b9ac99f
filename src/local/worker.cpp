#include "local/worker.h"

#include <thread>

#include "local/io_queue.h"
#include "os/error.h"
#include "os/memory/placement.h"
#include "os/text/units.h"
#include "target/control_plane.h"

namespace farblock::local {
namespace {

// Few requests are staged, and the pages are taken from the system only as they are used.
constexpr std::size_t kStagingBytes = 32 * kMiB;

}  // namespace

Result<std::unique_ptr<exports::MemoryRegistration>> plain_memory(std::span<std::byte> memory,
                                                                  volume::Volume* /*volume*/) {
  auto plain = std::make_unique<exports::MemoryRegistration>();
  plain->memory = memory;
  return plain;
}

Result<std::unique_ptr<Worker>> Worker::create(std::size_t index, os::LoopThread& thread,
                                               LogCallback sink, target::PostEvent post_event,
                                               exports::StallTimer& stall_timer) {
  std::optional<unsigned> cpu;
  thread.call([&] { cpu = os::pinned_cpu(); });
  const os::NumaScope placement(cpu);
  auto staging =
      exports::StagingPool::create(exports::BuddyAllocator::create(kStagingBytes), plain_memory);
  FARBLOCK_TRY(staging);
  auto channel = volume::IoChannel::create();
  FARBLOCK_TRY(channel);
  return std::unique_ptr<Worker>(new Worker(index, thread, std::move(sink), std::move(post_event),
                                            stall_timer, std::move(*staging), std::move(*channel)));
}

Worker::Worker(std::size_t index, os::LoopThread& thread, LogCallback sink,
               target::PostEvent post_event, exports::StallTimer& stall_timer,
               exports::StagingPool staging, std::unique_ptr<volume::IoChannel> channel)
    : thread_(thread),
      log_(std::move(sink)),
      post_event_(std::move(post_event)),
      staging_(std::move(staging)),
      reserves_(staging_, plain_memory, log_, [this] { loop().wake(*this); }),
      context_{index,    log_,      thread.loop(), *this,       *channel,
               staging_, reserves_, limit_timer_,  &stall_timer},
      channel_(std::move(channel)) {
  context_.on_sync_failed = [this](std::uint64_t id) {
    post_event_([id](target::ControlPlane& control) { control.volumes.on_sync_failed(id); });
  };
}

Worker::~Worker() = default;

void Worker::await_volumes() {
  for (bool busy = true; busy;) {
    thread_.call([&] { busy = channel_->in_flight() != 0; });
    if (busy) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

Result<std::uint64_t> Worker::add(IoQueue& queue) {
  // Not before now, so that a host which fails to start leaves nothing in the loop.
  if (!watched_) {
    FARBLOCK_TRY(reserves_.start(loop()));
    FARBLOCK_TRY(limit_timer_.start(loop()));
    FARBLOCK_TRY(loop().watch_edges(*this, channel_->fd()));
    watched_ = true;
  }
  queues_[++last_number_] = &queue;
  return last_number_;
}

void Worker::wake_queue(std::uint64_t number) {
  loop().post([this, number] {
    if (const auto found = queues_.find(number); found != queues_.end())
      found->second->wake_poller();
  });
}

void Worker::request_executor(std::uint64_t number, std::uint64_t session) {
  const exports::ConnectionId id{context_.worker_index, number};
  post_event_([id, session](target::ControlPlane& control) {
    control.handler.on_queue_request(id, session, {});
  });
}

void Worker::admit(std::uint64_t number, const Result<exports::QueueGrant>& grant) {
  const auto found = queues_.find(number);
  if (found == queues_.end()) {
    if (grant) report_closed(grant->session);
    return;
  }
  IoQueue& queue = *found->second;
  if (!grant) return queue.on_refused(grant.error());
  executors_.push_back(std::make_unique<Executor>(*this, context_, *grant, queue));
  active_.reserve(executors_.capacity());
  queue.on_admitted(*executors_.back());
}

void Worker::close_executors(std::uint64_t session) {
  for (const auto& executor : executors_) {
    if (executor->session() == session) executor->close();
  }
}

void Worker::retire(Executor& executor) {
  loop().post([this, retired = &executor, session = executor.session()] {
    std::erase(active_, retired);
    std::erase_if(executors_, [&](const auto& each) { return each.get() == retired; });
    report_closed(session);
    loop().wake(*this);  // Others may wait for the staging memory that it has freed.
  });
}

void Worker::report_closed(std::uint64_t session) const {
  post_event_(
      [session](target::ControlPlane& control) { control.sessions.on_queue_closed(session); });
}

bool Worker::advance() {
  const bool worked = exports::advance_all(active_);
  context_.submit_to_volumes();
  return worked;
}

void Worker::submit() {
  advance();
  if (active_.empty() && channel_->in_flight() == 0) return;
  loop().wake(*this);
  if (channel_->poll()) advance();
}

bool Worker::poll() {
  const bool completed = channel_->poll();
  return advance() || completed;
}

// Arming the channel costs a system call at its next poll, so it is done only when needed. A late
// signal may then never be cleared, which is why the loop watches only for edges.
bool Worker::arm() { return channel_->in_flight() == 0 || channel_->arm(); }

}  // namespace farblock::local
