// Signals a front end's eventfd, in a way that the front end cannot make block.
#pragma once

#include <memory>

#include "farblock/result.h"
#include "os/fd.h"

namespace farblock::virtio {

/// Errors: kInvalidArgument if `fd` is anything else, such as a pipe.
Result<> check_eventfd(int fd);

/// A write() sleeps once the eventfd's other holder has filled it and cleared O_NONBLOCK, which
/// they share. So the kernel signals it for us, on completing an asynchronous no-op. Where that is
/// forbidden it is written to if it has room, which leaves a small window. Thread: one.
class Signaller {
 public:
  static Result<std::unique_ptr<Signaller>> create();
  Signaller(const Signaller&) = delete;
  ~Signaller();

  void signal(int eventfd);

 private:
  explicit Signaller(os::EventFd always_writable);
  bool signal_by_completion(int eventfd);

  os::EventFd always_writable_;
  unsigned long context_ = 0;
  unsigned unreaped_ = 0;
};

}  // namespace farblock::virtio
