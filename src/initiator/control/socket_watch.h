// Wakes a strand for events on sockets that others read.
#pragma once

#include <poll.h>

#include <span>
#include <vector>

#include "initiator/control/control_threads.h"

namespace farblock::initiator {

/// While it exists, the control loop wakes the strand soon after a socket has one of its `events`.
/// The kernel can refuse a watch, so the strand must also look at regular times.
/// Thread: any but the control loop. Destroy it before a socket is closed.
class SocketWatch final : private os::Poller {
 public:
  /// Ignores negative descriptors.
  SocketWatch(const ControlContext& context, std::span<const pollfd> sockets)
      : thread_(context.threads()->loop_thread()),
        strand_(*context.strand()),
        sockets_(sockets.begin(), sockets.end()) {
    std::erase_if(sockets_, [](const pollfd& socket) { return socket.fd < 0; });
    thread_.call([this] {
      for (const pollfd& socket : sockets_) {
        static_cast<void>(thread_.loop().watch_edges(*this, socket.fd));
      }
    });
  }

  ~SocketWatch() override {
    thread_.call([this] {
      for (const pollfd& socket : sockets_) thread_.loop().unwatch(socket.fd);
      thread_.loop().forget(*this);
    });
  }

 private:
  // The loop arms a poller after each of its edges, but may poll it many times before that.
  bool poll() override { return false; }
  bool arm() override {
    if (::poll(sockets_.data(), sockets_.size(), 0) > 0) strand_.wake();
    return true;
  }

  os::LoopThread& thread_;
  Strand& strand_;
  std::vector<pollfd> sockets_;
};

}  // namespace farblock::initiator
