// Hands pages to a socket with no copy, through pipes that a worker's connections borrow.
#pragma once

#include <optional>
#include <vector>

#include "net/stream.h"
#include "os/fd.h"

namespace farblock::net {

/// Thread: its worker's.
class SplicePipePool {
  struct Pipe {
    os::Fd out;
    os::Fd in;
  };

 public:
  /// One connection's use of the pool. It holds a pipe only while its socket is full.
  class Splicer {
   public:
    explicit Splicer(SplicePipePool& pool) : pool_(pool) {}
    ~Splicer() { drop(); }

    /// Like send_plain(), but the kernel reads the memory later, perhaps only when the peer does.
    /// It may take less than the socket would. While is_blocked(), the next call must continue from
    /// the first unsent byte. Returns nothing if the caller must copy instead.
    std::optional<IoResult> send(int socket, std::span<iovec> iovecs);
    [[nodiscard]] bool is_blocked() const { return piped_bytes_ != 0; }
    /// Discards what the socket has not taken.
    void drop();

   private:
    SplicePipePool& pool_;
    std::optional<Pipe> pipe_;
    std::size_t piped_bytes_ = 0;
  };

 private:
  std::optional<Pipe> take();

  std::vector<Pipe> free_;
  unsigned count_ = 0;
  bool forbidden_ = false;
};

}  // namespace farblock::net
