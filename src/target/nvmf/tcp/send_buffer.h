// Gathers a connection's outgoing bytes, so that one system call sends many PDUs.
#pragma once

#include <array>
#include <memory>

#include "export/staging/staging_quota.h"
#include "net/scratch_pool.h"
#include "net/splice_pipe_pool.h"
#include "net/stream.h"

namespace farblock::target::nvmf::tcp {

/// Headers are written into a buffer that it holds only while bytes are unsent. Larger data is
/// borrowed where it lies. Thread: its connection's.
class SendBuffer {
 public:
  using Handle = exports::StagingQuota::Handle;

  /// The most that reserve() can be asked for.
  static constexpr std::size_t kMaxReservedBytes = net::ScratchPool::kBytes - 4 * kKiB;
  /// On AMD's Zen 3 a copy is several times slower if its destination lies a few bytes further into
  /// its page than its source. From a buffer's very start, the first PDU's data would lie so.
  static constexpr std::size_t kStartBytes = 2020;

  /// Borrows its arguments.
  SendBuffer(net::Stream& stream, net::ScratchPool& scratch_pool, net::SplicePipePool& pipes)
      : stream_(stream), copies_(scratch_pool), splicer_(pipes) {}

  /// Call it before the first borrow() of a staging buffer.
  void set_staging(std::shared_ptr<exports::StagingQuota> staging) {
    staging_ = std::move(staging);
  }

  /// Makes room to write `size_bytes` and to borrow once, and sends if that is needed. Returns
  /// false if it is blocked or has failed.
  bool reserve(std::size_t size_bytes) {
    return (copies_.data() != nullptr && has_room(size_bytes)) || make_room(size_bytes);
  }
  /// Where the next bytes are written, before commit().
  [[nodiscard]] std::byte* tail() const { return copies_.data() + copied_bytes_; }
  void commit(std::size_t size_bytes) {
    if (size_bytes == 0) return;
    if (!std::exchange(ends_in_copy_, true)) add_piece({tail(), 0}, {});
    iovecs_[end_ - 1].iov_len += size_bytes;
    copied_bytes_ += size_bytes;
    unsent_bytes_ += size_bytes;
  }
  /// Borrows `bytes` until they are sent, and then frees `buffer`, if there is one. Bytes that are
  /// `spliced` are read only when the peer receives them, even after the connection has ended.
  void borrow(Bytes bytes, Handle buffer, bool spliced) {
    add_piece({const_cast<std::byte*>(bytes.data()), bytes.size()}, {buffer, spliced});
    ends_in_copy_ = false;
    has_spliced_ |= spliced;
    unsent_bytes_ += bytes.size();
  }

  /// Sends as much as the stream takes.
  void flush();
  void fail(int number) { error_ = number; }
  /// Discards what is unsent, and gives back all that it has borrowed.
  void drop();

  [[nodiscard]] std::size_t unsent_bytes() const { return unsent_bytes_; }
  /// The stream took less than it had: call flush() when the socket is writable.
  [[nodiscard]] bool is_blocked() const { return blocked_; }
  /// An errno value, or 0. After an error it sends nothing.
  [[nodiscard]] int error() const { return error_; }
  /// Whether it has freed a staging buffer since the last call.
  bool has_freed_staging() { return std::exchange(freed_staging_, false); }

 private:
  static constexpr std::size_t kMaxPieces = 96;

  struct Loan {
    Handle buffer;
    bool spliced;
  };

  // A borrowed piece may need a written one on each side.
  [[nodiscard]] bool has_room(std::size_t size_bytes) const {
    return copied_bytes_ + size_bytes <= net::ScratchPool::kBytes && end_ + 3 <= kMaxPieces;
  }
  void add_piece(const iovec& piece, const Loan& loan) {
    iovecs_[end_] = piece;
    loans_[end_++] = loan;
  }
  bool make_room(std::size_t size_bytes);
  bool send_run();
  void skip(std::size_t size_bytes);

  net::Stream& stream_;
  net::ScratchPool::Buffer copies_;
  net::SplicePipePool::Splicer splicer_;
  std::shared_ptr<exports::StagingQuota> staging_;
  std::size_t copied_bytes_ = kStartBytes;  // With those that are skipped.
  std::size_t unsent_bytes_ = 0;
  std::size_t first_ = 0;  // Of the unsent pieces.
  std::size_t end_ = 0;
  int error_ = 0;
  bool ends_in_copy_ = false;
  bool has_spliced_ = false;
  bool blocked_ = false;
  bool freed_staging_ = false;
  std::array<iovec, kMaxPieces> iovecs_;
  std::array<Loan, kMaxPieces> loans_;
};

}  // namespace farblock::target::nvmf::tcp
