// Hands pages to a socket with no copy, through pipes that a worker's links borrow.
#pragma once

#include <optional>
#include <vector>

#include "fabric/providers/tcp/stream.h"
#include "os/fd.h"

namespace farblock::fabric::tcp {

/// Thread: its worker's.
class Pipes {
  struct Pipe {
    os::Fd out;
    os::Fd in;
  };

 public:
  /// One link's way through them. It holds a pipe only while its socket is full.
  class Splicer {
   public:
    explicit Splicer(Pipes& from) : from_(from) {}
    Splicer(const Splicer&) = delete;
    ~Splicer() { drop(); }

    /// As send_plain(), but the kernel reads the pieces later, perhaps only when the peer does. It
    /// may take less than the socket would. While is_blocked(), the next call must go on from the
    /// first byte that was not sent. Nothing, if they have to be copied after all.
    std::optional<Moved> send(int socket, std::span<iovec> pieces);
    [[nodiscard]] bool is_blocked() const { return piped_bytes_ != 0; }
    /// Lets go of what the socket has not taken.
    void drop();

   private:
    Pipes& from_;
    std::optional<Pipe> pipe_;
    std::size_t piped_bytes_ = 0;
  };

 private:
  std::optional<Pipe> take();

  std::vector<Pipe> free_;
  unsigned count_ = 0;
  bool forbidden_ = false;
};

}  // namespace farblock::fabric::tcp
