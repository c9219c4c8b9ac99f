// Signals another process's eventfd, in a way that the other process cannot make block.
#pragma once

#include <memory>

#include "farblock/result.h"
#include "os/fd.h"

namespace farblock::os {

/// Errors: kInvalidArgument if `fd` is anything else, such as a pipe.
Result<> check_eventfd(int fd);

/// A plain write() sleeps if the other holder has filled the eventfd and cleared O_NONBLOCK, which
/// both share. So this has the kernel signal it, on completing an asynchronous no-op. Where that is
/// forbidden, it checks for room and then writes, which leaves a small window. Thread: one.
class Signaller {
 public:
  static Result<std::unique_ptr<Signaller>> create();
  ~Signaller();

  void signal(int eventfd);

 private:
  explicit Signaller(EventFd always_writable);
  bool signal_by_completion(int eventfd);

  EventFd always_writable_;
  unsigned long context_ = 0;
  unsigned unreaped_ = 0;
};

}  // namespace farblock::os
