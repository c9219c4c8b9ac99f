#include "task.h"

#include <sys/eventfd.h>
#include <unistd.h>

#include <utility>

namespace farblock::fabric::python {

Doorbell::Doorbell() : fd_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {}

Doorbell::~Doorbell() {
  if (fd_ >= 0) close(fd_);
}

void Doorbell::ring() const { eventfd_write(fd_, 1); }

void Doorbell::clear() const {
  eventfd_t count = 0;
  eventfd_read(fd_, &count);
}

void Notifier::push(std::uint64_t id) {
  const std::lock_guard lock(mutex_);
  ended_.push_back(id);
  if (!take_follows_ && !std::exchange(rung_, true)) doorbell_.ring();
}

void Notifier::expect_take() {
  const std::lock_guard lock(mutex_);
  take_follows_ = true;
}

std::vector<std::uint64_t> Notifier::take() {
  const std::lock_guard lock(mutex_);
  take_follows_ = false;
  if (std::exchange(rung_, false)) doorbell_.clear();
  return std::exchange(ended_, {});
}

void Task::finish(std::optional<Error> failure) {
  if (done()) return;
  error_ = std::move(failure);
  {
    const std::lock_guard lock(mutex_);
    done_.store(true, std::memory_order_release);
  }
  ended_.notify_all();
  if (notifier_) std::exchange(notifier_, nullptr)->push(id_);
}

bool Task::sleep(Duration limit) {
  std::unique_lock lock(mutex_);
  return ended_.wait_for(lock, limit, [this] { return done(); });
}

}  // namespace farblock::fabric::python
