// Gathers a link's outgoing frames, so that one system call sends many.
#pragma once

#include <array>
#include <bitset>
#include <optional>

#include "fabric/provider.h"
#include "fabric/providers/tcp/splice_pipe_pool.h"
#include "fabric/providers/tcp/stream.h"
#include "os/text/units.h"

namespace farblock::fabric::tcp {

/// Heads and small payloads are copied; larger payloads go to the kernel from where they lie.
/// Those that allow late reads travel in trains, and a long train's pages are lent to the kernel.
class Sender {
 public:
  /// Starts with the greeting. `stream` is the one that flush() gets.
  Sender(Counters& counters, Pipes& pipes, const Stream& stream);
  Sender(const Sender&) = delete;

  /// kBusy if there is no room. It comes back once all is sent, and finished work is taken.
  Posted add(WorkId id, const Frame& frame);
  /// Sends what the stream takes. An errno value, or 0.
  int flush(Stream& stream);
  /// After the last flush().
  void drop() { splicer_.drop(); }

  [[nodiscard]] std::size_t unsent_bytes() const { return added_bytes_ - sent_bytes_; }
  [[nodiscard]] std::uint64_t sent_bytes() const { return sent_bytes_; }
  /// Whether the oldest kPending frame ends within the stream's first `size_bytes`.
  [[nodiscard]] bool has_finished(std::uint64_t size_bytes) const {
    return oldest_loan_ != next_loan_ && loans_[oldest_loan_ % kMaxLoans].end <= size_bytes;
  }
  WorkId take_finished() { return loans_[oldest_loan_++ % kMaxLoans].id; }

  /// Whether the frame's payload would be copied.
  static bool is_small(const Frame& frame) { return frame.payload_bytes <= kCopiedPayloadBytes; }

 private:
  // Up to here a copy costs less than two more pieces for the kernel and a completion.
  static constexpr std::size_t kCopiedPayloadBytes = 1 * kKiB;
  // For less, the two more system calls that lending takes cost more than the copy.
  static constexpr std::size_t kLentTrainBytes = 56 * kKiB;
  // A train's frames finish together, so a longer one could make a slow link look stalled.
  static constexpr std::size_t kFullTrainBytes = 1 * kMiB;
  static constexpr std::size_t kStagingBytes = 16 * kKiB;
  static constexpr std::size_t kMaxPieces = 192;
  static constexpr std::size_t kMaxLoans = 128;

  struct Loan {
    WorkId id;
    std::uint64_t end;  // Its payload is free when this much of the stream has been sent.
  };

  /// The one that still takes frames. Its heads are the last bytes that were staged.
  struct Train {
    std::size_t heads_piece;
    std::size_t first_loan;
    std::byte* prefix;
    std::size_t heads_bytes;
    std::size_t payload_bytes;
  };

  bool can_lend(const Frame& frame);
  void open_train();
  void close_train();
  void stage(Bytes bytes);
  void add_piece(std::byte* start, std::size_t size_bytes);
  Moved send_run(Stream& stream, bool& full);
  void skip(std::size_t size_bytes);

  Counters& counters_;
  Pipes::Splicer splicer_;
  const Stream& stream_;
  std::optional<bool> lends_pages_;  // Decided at the first frame that could be lent.
  std::optional<Train> train_;
  std::bitset<kMaxPieces> lent_;
  std::uint64_t added_bytes_ = 0;
  std::uint64_t sent_bytes_ = 0;
  std::size_t staged_bytes_ = 0;
  std::size_t first_piece_ = 0;
  std::size_t end_piece_ = 0;
  std::size_t oldest_loan_ = 0;
  std::size_t next_loan_ = 0;
  // Left uninitialised, so that a quiet link does not touch their pages.
  std::array<iovec, kMaxPieces> pieces_;
  std::array<Loan, kMaxLoans> loans_;
  std::array<std::byte, kStagingBytes> staging_;
};

}  // namespace farblock::fabric::tcp
