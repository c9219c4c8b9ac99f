// Gathers a link's outgoing frames, so that one system call sends many.
#pragma once

#include <array>

#include "fabric/provider.h"
#include "fabric/tcp/stream.h"
#include "os/units.h"

namespace farblock::fabric::tcp {

/// Heads and small payloads are copied; larger payloads go to the kernel from where they lie.
class Sender {
 public:
  /// Starts with the greeting.
  explicit Sender(Counters& counters);
  Sender(const Sender&) = delete;

  /// kBusy if there is no room. It comes back once all is sent, and finished work is taken.
  Posted add(WorkId id, const Frame& frame);
  /// Sends what the stream takes. An errno value, or 0.
  int flush(Stream& stream);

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
  static constexpr std::size_t kStagingBytes = 16 * kKiB;
  static constexpr std::size_t kMaxPieces = 192;
  static constexpr std::size_t kMaxLoans = 128;

  struct Loan {
    WorkId id;
    std::uint64_t end;  // Its payload is free when this much of the stream has been sent.
  };

  void stage(Bytes bytes);
  void add_piece(std::byte* start, std::size_t size_bytes);

  Counters& counters_;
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
