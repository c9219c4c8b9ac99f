// Cuts a link's incoming bytes into frames.
#pragma once

#include <array>
#include <optional>

#include "fabric/provider.h"
#include "fabric/providers/tcp/buffers.h"
#include "fabric/providers/tcp/stream.h"
#include "fabric/providers/tcp/wire.h"

namespace farblock::fabric::tcp {

/// Whole frames are delivered from a buffer that all of a worker's links share. Only a frame that
/// is cut short is kept here, and the rest of its payload is read straight to where it belongs.
class Receiver {
 public:
  static constexpr std::size_t kSharedBufferBytes = 256 * kKiB;

  Receiver(LinkEvents& sink, Counters& counters, std::byte* shared_buffer, Buffers& buffers)
      : sink_(sink), counters_(counters), buffer_(shared_buffer), spare_(buffers) {}
  Receiver(const Receiver&) = delete;

  /// Reads a bounded amount and delivers its frames; whether any bytes came.
  bool receive(Stream& stream);
  /// Set once the stream has ended or made no sense. Then receive() must not be called again.
  [[nodiscard]] const std::optional<Error>& error() const { return error_; }

 private:
  void absorb(std::size_t size_bytes);
  void parse(Bytes bytes);
  bool take_greeting(Bytes& bytes);
  bool take_frame(Bytes& bytes);
  bool take_train(Bytes& bytes, Bytes rest, std::size_t heads_bytes);
  void start_payload(Bytes head, std::size_t payload_bytes, Bytes arrived);
  void fill_payload(std::size_t size_bytes);

  LinkEvents& sink_;
  Counters& counters_;
  std::byte* buffer_;
  std::optional<Error> error_;
  bool greeted_ = false;
  unsigned bulk_frames_ = 0;  // For how many more frames a large one counts as likely.

  std::span<std::byte> payload_;  // Of the frame that is being filled, whose head is in kept_.
  std::size_t filled_bytes_ = 0;
  std::size_t kept_bytes_ = 0;  // Otherwise kept_ has the start of a frame, up to its head's end.
  Bytes train_;                 // The heads of a train that are still to be delivered.
  Buffers::Loan spare_;         // For a payload that the sink has no place for.
  static_assert(kFramePayloadBytes <= Buffers::kBytes);
  std::array<std::byte, sizeof(FramePrefix) + kMaxTrainHeadBytes> kept_;
  std::array<std::byte, kMaxTrainHeadBytes> train_room_;
  static_assert(kMaxFrameHeadBytes <= kMaxTrainHeadBytes);
};

}  // namespace farblock::fabric::tcp
