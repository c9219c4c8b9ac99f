// The registry's effects, as tasks for the workers and for background threads.
#include "target/control_thread.h"

#include "os/error.h"
#include "os/random.h"

namespace farblock::target {

Coordinator::Coordinator(const Settings& settings,
                         const std::vector<std::unique_ptr<Worker>>& workers, os::TimerFd timer)
    : workers_(workers),
      registry_({boot_id(), settings.control_timeout, settings.log, settings.limits}, *this),
      timer_(std::move(timer)) {}

Result<std::unique_ptr<Coordinator>> Coordinator::start(
    const Settings& settings, const std::vector<std::unique_ptr<Worker>>& workers) {
  auto timer = os::TimerFd::create();
  FARBLOCK_TRY(timer);
  std::unique_ptr<Coordinator> started(new Coordinator(settings, workers, std::move(*timer)));
  auto thread = os::LoopThread::start("fb-sessions");
  FARBLOCK_TRY(thread);
  Coordinator* const self = started.get();
  self->thread_ = std::move(*thread);
  self->tell_ = [self, mailbox = self->thread_->loop().mailbox()](auto event) {
    mailbox->post([self, apply = std::move(event)] {
      apply(self->registry_);
      self->advance();
    });
  };
  Result<> watched;
  self->thread_->call([&] { watched = self->thread_->loop().watch(*self, self->timer_.fd()); });
  FARBLOCK_TRY(watched);
  return started;
}

void Coordinator::call(const Registry::Event& event) {
  thread_->call([&] {
    event(registry_);
    advance();
  });
}

Status Coordinator::status() {
  Status status;
  thread_->call([&] { status = registry_.status(); });
  return status;
}

std::future<void> Coordinator::stop() {
  std::future<void> idle;
  thread_->call([&] {
    idle = on_idle_.emplace().get_future();
    registry_.stop();
    advance();
  });
  return idle;
}

void Coordinator::advance() {
  const TimePoint now = os::now();
  due_ = registry_.advance(now);
  if (due_ == TimePoint::max()) {
    timer_.stop();
  } else {
    timer_.start_once(due_ - now);
  }
  if (on_idle_ && registry_.idle()) std::exchange(on_idle_, std::nullopt)->set_value();
}

bool Coordinator::poll() {
  if (os::now() >= due_) advance();
  return false;
}

template <typename Action>
void Coordinator::on_worker(std::size_t index, Action action) {
  Worker& worker = *workers_[index];
  worker.thread().loop().post([&worker, act = std::move(action)]() mutable { act(worker); });
}

void Coordinator::reply(ConnectionId link, protocol::Control reply) {
  on_worker(link.worker, [link, message = std::move(reply)](Worker& worker) {
    worker.server().reply(link, message);
  });
}

void Coordinator::hang_up(ConnectionId link) {
  on_worker(link.worker, [link](Worker& worker) { worker.server().hang_up(link); });
}

void Coordinator::admit(ConnectionId link, Result<exports::QueueGrant> admission) {
  on_worker(link.worker, [link, word = std::move(admission)](Worker& worker) mutable {
    worker.server().admit(link, std::move(word));
  });
}

void Coordinator::close_queues(std::uint64_t session) {
  for (std::size_t i = 0; i < workers_.size(); ++i) {
    on_worker(i, [session](Worker& worker) { worker.server().close_queues(session); });
  }
}

void Coordinator::session_over() {
  for (std::size_t i = 0; i < workers_.size(); ++i) {
    on_worker(i, [](Worker& worker) { worker.log_totals(); });
  }
}

void Coordinator::save(const ExportedVolume& volume, const VolumeState& state) {
  const auto report = [id = volume.id](const Result<>& outcome) -> Registry::Event {
    return [id, outcome](Registry& registry) { registry.on_saved(id, outcome); };
  };
  if (!volume.state_file) return tell_(report({}));
  run([report, file = volume.state_file, state] { return report(file->save(state)); });
}

void Coordinator::run(Registry::Job job) {
  // What the job owns goes first, so that the registry's share of a volume is the last.
  auto task = [tell = tell_, work = std::make_shared<Registry::Job>(std::move(job))] {
    Registry::Event event = std::exchange(*work, {})();
    tell(std::move(event));
  };
  // With no thread to be had, a delay is better than a volume that is stuck for good.
  if (!os::run_in_background(task)) task();
}

std::uint64_t Coordinator::new_session_id() { return os::random_id(); }

}  // namespace farblock::target
