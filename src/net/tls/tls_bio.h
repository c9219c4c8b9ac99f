// The ciphertext between a socket and OpenSSL. OpenSSL never sees the socket: it reads and writes
// these buffers, so that one system call moves many records.
#pragma once

#include <openssl/bio.h>

#include "net/scratch_pool.h"

namespace farblock::net {

/// Thread: its connection's. No call blocks.
struct TlsBio {
  /// Holds a buffer of the pool only while it is not empty.
  struct Queue {
    [[nodiscard]] bool empty() const { return begin == end; }
    [[nodiscard]] std::size_t room() const { return ScratchPool::kBytes - end; }
    [[nodiscard]] std::span<std::byte> bytes() const {
      return {memory.data() + begin, end - begin};
    }
    void drop(std::size_t size_bytes) {
      begin += size_bytes;
      if (!empty()) return;
      begin = end = 0;
      memory.release();
    }

    ScratchPool::Buffer memory;
    std::size_t begin = 0;
    std::size_t end = 0;
  };

  /// Returns a new BIO that reads `in` and writes `out`, or null. This object must outlive it.
  BIO* create_bio();
  /// Appends up to `max_bytes` from the socket to `in`, and returns how many.
  std::size_t fetch(std::size_t max_bytes);
  /// Sends from `out`, and returns whether it is now empty.
  bool flush();

  int socket;
  Queue in;
  Queue out;
  int receive_error = 0;  ///< This and `send_error` are errno values, and are never cleared.
  int send_error = 0;
  bool wants_input = false;  ///< OpenSSL has asked for more than `in` held.
};

}  // namespace farblock::net
