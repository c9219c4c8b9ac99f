#include "call.h"

#include <unistd.h>

#include <algorithm>

namespace farblock::fabric::python {
namespace {

// Stops the task of a Call that was destroyed too early. Its destructor blocks.
struct Orphan {
  Orphan(std::shared_ptr<Engine> its_engine, std::shared_ptr<Task> its_task)
      : engine(std::move(its_engine)), task(std::move(its_task)) {}
  Orphan(const Orphan&) = delete;
  Orphan& operator=(const Orphan&) = delete;
  ~Orphan() {
    engine->driver.call([this] { task->cancel(); });
    while (!task->sleep(Call::kGrace)) engine->driver.call([this] { task->abort(); });
  }

  std::shared_ptr<Engine> engine;
  std::shared_ptr<Task> task;
};

// Sets Python's exception aside while other calls are made.
class SavedException {
 public:
  SavedException() {
    PyObject* parts[3];
    PyErr_Fetch(&parts[0], &parts[1], &parts[2]);
    for (int index = 0; index < 3; ++index) parts_[index].reset(parts[index]);
  }
  [[noreturn]] void raise_again() {
    PyErr_Restore(parts_[0].release(), parts_[1].release(), parts_[2].release());
    throw PythonError{};
  }

 private:
  Object parts_[3];
};

}  // namespace

DomainHandle::~DomainHandle() {
  if (inherited()) {
    keep_for_ever(std::move(engine_));
  } else {
    engine_->close();
  }
}

LoopLink::LoopLink(const DomainHandle& domain) : engine_(domain.engine()) {
  if (notifier_->fd() < 0) {
    raise({Errc::kNoResources, "there is no file descriptor for the loop; raise `ulimit -n`"});
  }
  worker_fd_ = engine_->driver.duplicate_fd();  // Without it, the background thread polls.
}

LoopLink::~LoopLink() {
  if (worker_fd_ >= 0) close(worker_fd_);
  if (process_.inherited()) keep_for_ever(std::move(engine_));
}

std::vector<int> LoopLink::fds() const {
  if (worker_fd_ < 0) return {notifier_->fd()};
  return {notifier_->fd(), worker_fd_};
}

std::vector<std::uint64_t> LoopLink::poll() {
  process_.check("fabric Domain");
  return without_gil([this] {
    notifier_->expect_take();
    engine_->driver.pump();
    return notifier_->take();
  });
}

Call::Call(std::shared_ptr<DomainHandle> domain, std::shared_ptr<Task> task,
           std::shared_ptr<void> borrowed, std::function<Object()> convert)
    : domain_(std::move(domain)),
      task_(std::move(task)),
      borrowed_(std::move(borrowed)),
      convert_(std::move(convert)) {}

Call::~Call() {
  if (domain_->inherited()) {
    keep_for_ever(std::move(task_));
  } else if (started_ && !(answered_ && task_->done())) {
    destroy_in_background(std::make_shared<Orphan>(domain_->engine(), std::move(task_)),
                          std::move(borrowed_));
  }
}

void Call::claim_start() {
  if (std::exchange(started_, true)) raise({Errc::kInvalidArgument, "a call starts only once"});
}

Object Call::run(std::optional<Duration> timeout) {
  Driver& driver = domain_->engine()->driver;
  claim_start();
  std::optional<Clock::time_point> deadline;
  if (timeout) deadline = Clock::now() + *timeout;
  const Duration limit = std::min<Duration>(timeout.value_or(kSignalInterval), kSignalInterval);
  const bool done = without_gil([&] { return driver.run(*task_, limit); });
  try {
    wait(done, deadline);
  } catch (const PythonError&) {
    SavedException saved;
    stop();
    saved.raise_again();
  }
  return result();
}

void Call::wait(bool done, std::optional<Clock::time_point> deadline) {
  while (!done) {
    check_signals();
    static_cast<void>(domain_->engine());  // A signal's handler may have forked.
    Duration limit = kSignalInterval;
    if (deadline) limit = std::min<Duration>(limit, *deadline - Clock::now());
    if (limit.count() <= 0) raise({Errc::kTimedOut, "nothing came within the timeout"});
    done = without_gil([&] { return task_->sleep(limit); });
  }
  // Python would otherwise raise KeyboardInterrupt as the call returns, and drop what it took.
  if (task_->receives()) check_signals();
}

bool Call::start(const LoopLink& link) {
  Driver& driver = domain_->engine()->driver;
  claim_start();
  return without_gil([&] { return driver.start(*task_, link.notifier()); });
}

Object Call::result() {
  if (!task_->done() || std::exchange(answered_, true)) {
    raise({Errc::kInvalidArgument, "the call has no result"});
  }
  // A traceback can keep the call alive, and must not keep its buffer from being resized.
  const std::shared_ptr<void> borrowed = std::move(borrowed_);
  if (task_->error()) raise(*task_->error());
  if (convert_) return convert_();
  Py_INCREF(Py_None);
  return Object(Py_None);
}

bool Call::cancel() {
  if (domain_->inherited()) return true;
  if (started_ && !std::exchange(answered_, true)) {
    Driver& driver = domain_->engine()->driver;
    without_gil([&] { driver.call([this] { task_->cancel(); }); });
  }
  if (started_ && !task_->done()) return false;
  started_ = answered_ = true;
  if (!task_->done()) task_->finish_cancelled();
  borrowed_ = nullptr;
  return true;
}

void Call::abort() {
  if (domain_->inherited() || !started_) return;
  Driver& driver = domain_->engine()->driver;
  without_gil([&] { driver.call([this] { task_->abort(); }); });
}

void Call::stop(Duration grace) {
  const Clock::time_point grace_end = Clock::now() + grace;
  try {
    while (!cancel()) {
      if (Clock::now() >= grace_end) abort();
      if (!without_gil([&] { return task_->sleep(kSignalInterval); })) check_signals();
    }
  } catch (const PythonError&) {
    // A second Ctrl-C. If even this does not end the task, the destructor keeps its memory alive.
    SavedException saved;
    abort();
    if (!domain_->inherited()) without_gil([&] { task_->sleep(kGrace); });
    cancel();
    saved.raise_again();
  }
}

}  // namespace farblock::fabric::python
