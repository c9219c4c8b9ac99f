#include "target/control_thread.h"

#include "os/error.h"

namespace farblock::target {

ControlThread::ControlThread(const Settings& settings, Router& router, os::TimerFd timer,
                             os::TimerFd stall_timer)
    : router_(router),
      control_(settings, exports::boot_id(), *this),
      stall_timer_(std::move(stall_timer), settings.log),
      timer_(std::move(timer)) {}

Result<std::unique_ptr<ControlThread>> ControlThread::start(const Settings& settings,
                                                            Router& router) {
  auto timer = os::TimerFd::create();
  FARBLOCK_TRY(timer);
  auto stall_timer = os::TimerFd::create();
  FARBLOCK_TRY(stall_timer);
  std::unique_ptr<ControlThread> started(
      new ControlThread(settings, router, std::move(*timer), std::move(*stall_timer)));
  auto thread = os::LoopThread::start("fb-sessions");
  FARBLOCK_TRY(thread);
  ControlThread* const self = started.get();
  self->thread_ = std::move(*thread);
  self->post_event_ = [self, mailbox = self->thread_->loop().mailbox()](auto event) {
    mailbox->post([self, apply = std::move(event)] {
      apply(self->control_);
      self->advance();
    });
  };
  Result<> watched;
  self->thread_->call([&] {
    watched = self->thread_->loop().watch(*self, self->timer_.fd());
    if (watched) watched = self->stall_timer_.start(self->thread_->loop());
  });
  FARBLOCK_TRY(watched);
  return started;
}

void ControlThread::call(const std::function<void(ControlPlane&)>& event) {
  thread_->call([&] {
    event(control_);
    advance();
  });
}

void ControlThread::measure_space() {
  exports::SpaceMeters meters;
  call([&](ControlPlane& control) { meters = control.volumes.space_meters(); });
  exports::measure_space(std::move(meters));
}

std::future<void> ControlThread::stop() {
  std::future<void> idle;
  call([&](ControlPlane& control) {
    idle = on_idle_.emplace().get_future();
    control.sessions.stop();
  });
  return idle;
}

void ControlThread::advance() {
  const TimePoint now = os::now();
  const TimePoint due = control_.advance(now);
  if (due != due_ && due == TimePoint::max()) timer_.stop();
  if (due != due_ && due != TimePoint::max()) timer_.start_once(due - now);
  due_ = due;
  if (on_idle_ && control_.sessions.idle()) std::exchange(on_idle_, std::nullopt)->set_value();
}

bool ControlThread::poll() {
  if (os::now() >= due_) advance();
  return false;
}

void ControlThread::save(const exports::ExportedVolume& volume, const exports::VolumeState& state) {
  const auto report = [this, id = volume.id](const Result<>& outcome) -> Completion {
    return [this, id, outcome] { control_.volumes.on_saved(id, outcome); };
  };
  if (!volume.state_file) return post_event_([done = report({})](ControlPlane&) { done(); });
  run([report, file = volume.state_file, state,
       watched = watch_job(volume, "saving its state", volume.state_folder)] {
    return report(file->save(state));
  });
}

std::shared_ptr<const void> ControlThread::watch_job(const exports::ExportedVolume& volume,
                                                     const char* what, const std::string& storage) {
  std::shared_ptr<const void> job =
      volume.watch->add(exports::VolumeWatch::Job{what, storage, os::now()});
  stall_timer_.add(volume.watch);
  return job;
}

void ControlThread::run(Job job) {
  // The job is destroyed first, so that the table's reference to a volume is the last one.
  auto task = [post = post_event_, work = std::make_shared<Job>(std::move(job))] {
    Completion completion = std::exchange(*work, {})();
    post([done = std::move(completion)](ControlPlane&) { done(); });
  };
  // With no thread to be had, a delay is better than a volume that is stuck for good.
  if (!os::run_in_background(task)) task();
}

}  // namespace farblock::target
