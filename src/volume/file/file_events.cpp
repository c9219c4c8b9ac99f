// All files share one inotify instance, because a user has only 128 by default.
#include "volume/file/file_events.h"

#include <sys/inotify.h>
#include <unistd.h>

#include <mutex>
#include <utility>

#include "os/fd.h"
#include "os/file.h"

namespace farblock::volume {

struct FileEvents::Instance {
  static std::shared_ptr<Instance> shared() {
    static std::mutex creating;
    static std::weak_ptr<Instance> current;
    const std::lock_guard lock(creating);
    std::shared_ptr<Instance> instance = current.lock();
    if (!instance) current = instance = std::make_shared<Instance>();
    return instance;
  }

  // Events of a file carry no name, so each has the same size.
  void read_events() {
    inotify_event event{};
    while (read(fd.get(), &event, sizeof(event)) > 0) {
      if ((event.mask & IN_Q_OVERFLOW) != 0) {
        for (auto& [watch, mask] : masks) mask |= IN_MODIFY;
      } else if (const auto found = masks.find(event.wd); found != masks.end()) {
        found->second |= event.mask;
      }
    }
  }

  const os::Fd fd{inotify_init1(IN_NONBLOCK | IN_CLOEXEC)};
  std::mutex mutex;
  Masks masks;
};

FileEvents::FileEvents(int fd) : path_(os::path_of_descriptor(fd)) {}

void FileEvents::start() {
  stop();
  if (!instance_) instance_ = Instance::shared();
  if (!node_) node_ = Masks{{0, 0}}.extract(0);
  const std::lock_guard lock(instance_->mutex);
  watch_ =
      inotify_add_watch(instance_->fd.get(), path_.c_str(), IN_MODIFY | IN_ATTRIB | IN_MASK_CREATE);
  if (watch_ < 0) return;
  node_.key() = watch_;
  node_.mapped() = 0;
  instance_->masks.insert(std::move(node_));
}

void FileEvents::stop() {
  if (watch_ < 0) return;
  const std::lock_guard lock(instance_->mutex);
  node_ = instance_->masks.extract(watch_);
  inotify_rm_watch(instance_->fd.get(), std::exchange(watch_, -1));
  instance_->read_events();
}

bool FileEvents::take_attribute_change() {
  if (watch_ < 0) return false;
  const std::lock_guard lock(instance_->mutex);
  instance_->read_events();
  std::uint32_t& mask = instance_->masks[watch_];
  return std::exchange(mask, mask & IN_MODIFY) == IN_ATTRIB;
}

}  // namespace farblock::volume
