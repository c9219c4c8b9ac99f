// Gathers a link's outgoing frames, so that one system call sends many.
#pragma once

#include <array>
#include <bitset>
#include <optional>

#include "fabric/provider.h"
#include "net/splice_pipe_pool.h"
#include "net/stream.h"
#include "os/text/units.h"

namespace farblock::fabric::tcp {

/// Heads and small payloads are copied. Larger payloads are borrowed until they are sent. Those
/// that allow zero-copy send travel in batches (see wire.h), and a long such batch is spliced.
/// Short ones that allow look-ahead travel in batches too, so that the peer receives them in place.
class Sender {
 public:
  /// Queues the greeting. Borrows all three arguments.
  Sender(Counters& counters, net::SplicePipePool& pipes, net::Stream& stream);

  /// Returns kBusy if it is full. Room returns when all is sent and finished work is taken.
  Posted add(WorkId id, const Frame& frame);
  /// Sends as much as the stream takes. Returns an errno value, or 0.
  int flush();
  /// Releases the pages that the socket has not taken. Call it after the last flush().
  void drop() { splicer_.drop(); }

  [[nodiscard]] std::size_t unsent_bytes() const { return added_bytes_ - sent_bytes_; }
  [[nodiscard]] std::uint64_t sent_bytes() const { return sent_bytes_; }
  /// Whether the oldest kPending frame ends within the stream's first `size_bytes`.
  [[nodiscard]] bool has_finished(std::uint64_t size_bytes) const {
    return oldest_pending_ != next_pending_ &&
           pending_[oldest_pending_ % kMaxPending].end <= size_bytes;
  }
  WorkId take_finished() { return pending_[oldest_pending_++ % kMaxPending].id; }

  /// Whether the frame's payload would be copied.
  static bool is_small(const Frame& frame) { return frame.payload_bytes <= kCopiedPayloadBytes; }

 private:
  // Up to this size a copy costs less than two more iovecs and a completion.
  static constexpr std::size_t kCopiedPayloadBytes = 1 * kKiB;
  // Below this size, the two extra system calls of splicing cost more than the copy.
  static constexpr std::size_t kMinSplicedBytes = 56 * kKiB;
  // A batch's frames finish together, so a longer one could make a slow link look stalled.
  static constexpr std::size_t kMaxBatchBytes = 1 * kMiB;
  static constexpr std::size_t kCopyBufferBytes = 16 * kKiB;
  static constexpr std::size_t kMaxIovecs = 192;
  static constexpr std::size_t kMaxPending = 128;

  struct PendingSend {
    WorkId id;
    std::uint64_t end;  // Its payload is free when this much of the stream has been sent.
  };

  /// The batch that still takes frames. Its heads are the last bytes in the copy buffer.
  struct FrameBatch {
    std::size_t heads_iovec;
    std::size_t first_pending;
    std::byte* prefix;
    std::size_t heads_bytes;
    std::size_t payload_bytes;
    bool may_splice;
  };

  bool can_splice(const Frame& frame);
  void open_batch(bool may_splice);
  void close_batch();
  void copy_in(Bytes bytes);
  void add_iovec(std::byte* start, std::size_t size_bytes);
  net::IoResult send_run(bool& full);
  void skip(std::size_t size_bytes);

  Counters& counters_;
  net::SplicePipePool::Splicer splicer_;
  net::Stream& stream_;
  std::optional<bool> may_splice_;  // Decided at the first frame that allows it.
  std::optional<FrameBatch> batch_;
  std::bitset<kMaxIovecs> spliced_;
  std::uint64_t added_bytes_ = 0;
  std::uint64_t sent_bytes_ = 0;
  std::size_t buffered_bytes_ = 0;
  std::size_t first_iovec_ = 0;
  std::size_t end_iovec_ = 0;
  std::size_t oldest_pending_ = 0;
  std::size_t next_pending_ = 0;
  // Left uninitialised, so that a quiet link does not touch their pages.
  std::array<iovec, kMaxIovecs> iovecs_;
  std::array<PendingSend, kMaxPending> pending_;
  std::array<std::byte, kCopyBufferBytes> copy_buffer_;
};

}  // namespace farblock::fabric::tcp
