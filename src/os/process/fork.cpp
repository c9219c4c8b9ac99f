#include "os/process/fork.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <mutex>

#include "os/error.h"

namespace farblock::os {
namespace {

std::mutex fork_hooks_mutex;

// Never destroyed, because static objects have hooks too.
IntrusiveList<ForkHook>* fork_hooks = nullptr;

}  // namespace

std::uint32_t ProcessMark::forks_so_far() {
  ForkHook::install();
  return forks;
}

Error inherited_error(const char* object) {
  return make_error(Errc::kDisconnected,
                    "this {} belongs to the parent process; after fork(), open a new one", object);
}

void ForkHook::install() {
  static const int status = [] {
    fork_hooks = new IntrusiveList<ForkHook>;
    return pthread_atfork([] { fork_hooks_mutex.lock(); }, [] { fork_hooks_mutex.unlock(); },
                          run_all);
  }();
  FARBLOCK_ASSERT(status == 0);
}

void ForkHook::run_all() {
  const int number = errno;
  ++ProcessMark::forks;
  fork_hooks->drain([](ForkHook& hook) { hook.in_child_(); });
  fork_hooks_mutex.unlock();
  errno = number;
}

ForkHook::ForkHook(std::function<void()> in_child) : in_child_(std::move(in_child)) {
  install();
  const std::lock_guard lock(fork_hooks_mutex);
  fork_hooks->add(entry_);
}

ForkHook::~ForkHook() {
  const std::lock_guard lock(fork_hooks_mutex);
  entry_.unlink();
}

void keep_for_ever(const void* object) {
  struct Kept {
    const void* object;
    Kept* earlier;
  };
  static std::atomic<Kept*> last{nullptr};
  auto* const kept = new Kept{object, nullptr};
  kept->earlier = last.exchange(kept);
}

std::function<void()> close_in_child(int socket) {
  return [socket] {
    // First, so that there is a number for the placeholder even at the limit of descriptors.
    close(socket);
    const int placeholder = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (placeholder < 0 || placeholder == socket) return;
    dup3(placeholder, socket, O_CLOEXEC);
    close(placeholder);
  };
}

}  // namespace farblock::os
