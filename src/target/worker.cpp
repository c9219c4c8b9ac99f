#include "target/worker.h"

#include <sched.h>

#include <thread>

#include "fabric/core/worker_report.h"
#include "os/error.h"
#include "os/memory/placement.h"
#include "target/control_plane.h"
#include "target/domain_regions.h"

namespace farblock::target {

Worker::Worker(const Setup& setup, os::Loop& loop, exports::StagingPool staging,
               std::unique_ptr<volume::IoChannel> channel)
    : staging_(std::move(staging)),
      reserves_(staging_, DomainRegions::in(setup.domains, setup.nvme_transports),
                setup.settings.log, [this] { context_.loop.wake(*this); }),
      context_{setup.index,  setup.settings.log, loop, *this, *channel, staging_, reserves_,
               limit_timer_, setup.stall_timer},
      server_(context_, setup.settings, setup.limiter, setup.post_event),
      nvme_server_(
          context_, setup.settings, setup.limiter,
          [post = setup.post_event](std::function<void(nvmf::Control&)> event) {
            post([apply = std::move(event)](ControlPlane& control) { apply(*control.nvme); });
          }),
      channel_(std::move(channel)) {
  context_.on_sync_failed = [post = setup.post_event](std::uint64_t volume_id) {
    post([volume_id](ControlPlane& control) { control.volumes.on_sync_failed(volume_id); });
  };
}

Result<std::unique_ptr<Worker>> Worker::create(const Setup& setup, os::Loop& loop) {
  const os::NumaScope placement(setup.thread.cpu);
  auto staging =
      exports::StagingPool::create(exports::BuddyAllocator::create(setup.staging_bytes),
                                   DomainRegions::in(setup.domains, setup.nvme_transports));
  FARBLOCK_TRY(staging);
  auto channel = volume::IoChannel::create();
  FARBLOCK_TRY(channel);
  std::unique_ptr<Worker> worker(new Worker(setup, loop, std::move(*staging), std::move(*channel)));
  for (const fabric::Domain& domain : setup.domains) FARBLOCK_TRY(worker->server_.add(domain));
  return worker;
}

Result<std::unique_ptr<Worker>> Worker::start(const Setup& setup) {
  auto thread = os::LoopThread::start(fmt::format("fb-worker-{}", setup.index), setup.thread);
  FARBLOCK_TRY(thread);
  auto worker = create(setup, (*thread)->loop());
  FARBLOCK_TRY(worker);
  (*worker)->thread_ = std::move(*thread);
  Result<> polling;
  (*worker)->thread_->call([&] { polling = (*worker)->start_polling(setup.nvme_transports); });
  FARBLOCK_TRY(polling);
  return worker;
}

Result<> Worker::start_polling(const nvmf::Transports& nvme_transports) {
  FARBLOCK_TRY(nvme_server_.start(nvme_transports));
  for (native::PollGroup& group : server_.poll_groups()) {
    FARBLOCK_TRY(context_.loop.watch(group, group.fabric->fd()));
  }
  FARBLOCK_TRY(reserves_.start(context_.loop));
  FARBLOCK_TRY(limit_timer_.start(context_.loop));
  return context_.loop.watch(*this, channel_->fd());
}

bool Worker::turn() {
  bool worked = context_.loop.mailbox()->run();
  for (native::PollGroup& group : server_.poll_groups()) worked |= group.poll();
  return poll() || worked;
}

bool Worker::poll() {
  const bool completed = channel_->poll();
  const bool advanced = nvme_server_.advance();
  return server_.advance() || advanced || completed;
}

void Worker::stop() {
  if (!thread_) return;
  // The loop must go on until the volumes' requests have given back the memory that they borrowed.
  for (bool busy = true; busy;) {
    thread_->call([&] {
      server_.close_all_queues();
      busy = !nvme_server_.try_to_stop() || channel_->in_flight() != 0;
    });
    if (busy) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  thread_.reset();
}

std::future<void> Worker::refresh_status() {
  std::promise<void> refreshed;
  std::future<void> future = refreshed.get_future();
  context_.loop.post([this, done = std::move(refreshed)]() mutable {
    const std::lock_guard lock(status_mutex_);
    status_ = {queue_count(), context_.loop.counts()};
    done.set_value();
  });
  return future;
}

WorkerStatus Worker::status() const {
  const std::lock_guard lock(status_mutex_);
  return status_;
}

void Worker::log_totals(LogLevel level) {
  fabric::Counters sum;
  for (const native::PollGroup& group : server_.poll_groups()) sum += group.fabric->counters();
  fabric::log_report(context_.log,
                     {context_.worker_index, sched_getcpu(), context_.loop.requests(),
                      context_.loop.counts(), sum},
                     level);
}

}  // namespace farblock::target
