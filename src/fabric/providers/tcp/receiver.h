// Cuts a link's incoming bytes into frames.
#pragma once

#include <array>
#include <optional>

#include "fabric/provider.h"
#include "fabric/providers/tcp/wire.h"
#include "net/scratch_pool.h"
#include "net/stream.h"

namespace farblock::fabric::tcp {

/// Whole frames are delivered from a buffer that all of a worker's links share. Only a partly
/// received frame is kept here, and the rest of its payload is read straight to its destination. So
/// are the later payloads of its batch, if the core can say where they belong.
class Receiver {
 public:
  static constexpr std::size_t kSharedBufferBytes = 256 * kKiB;

  Receiver(LinkEvents& events, Counters& counters, std::byte* shared_buffer,
           net::ScratchPool& scratch_pool)
      : events_(events), counters_(counters), buffer_(shared_buffer), spare_(scratch_pool) {}

  /// Reads a bounded amount and delivers its frames. Returns whether any bytes came.
  bool receive(net::Stream& stream);
  /// Set once the stream has ended or is malformed. Then receive() must not be called again.
  [[nodiscard]] const std::optional<Error>& error() const { return error_; }

 private:
  static constexpr std::size_t kMaxPlacedPayloads = 64;

  /// Where one read puts its bytes: payloads in their destinations, and the rest in the shared
  /// buffer.
  struct ReadPlan {
    void add(std::span<std::byte> memory) {
      iovecs[count++] = {memory.data(), memory.size()};
      size_bytes += memory.size();
    }

    std::array<iovec, kMaxPlacedPayloads + 1> iovecs;
    std::size_t count = 0;
    std::size_t size_bytes = 0;
  };

  void plan_read(ReadPlan& plan);
  void consume(const ReadPlan& plan, std::size_t size_bytes);
  void parse(Bytes bytes);
  bool take_greeting(Bytes& bytes);
  bool take_frame(Bytes& bytes);
  void note_payload(std::size_t size_bytes);
  bool take_batch(Bytes& bytes, Bytes rest, std::size_t heads_bytes);
  void start_payload(Bytes head, std::size_t payload_bytes, Bytes arrived);
  void fill_payload(std::size_t size_bytes);

  LinkEvents& events_;
  Counters& counters_;
  std::byte* buffer_;
  std::optional<Error> error_;
  bool greeted_ = false;
  // A *transfer* is a batch, or a frame outside one.
  std::size_t transfer_bytes_ = 0;  // The payload of the present one, so far.
  unsigned bulk_transfers_ = 0;     // A large payload counts as likely for this many more.

  std::span<std::byte> payload_;  // Of the frame that is being filled, whose head is in kept_.
  std::size_t filled_bytes_ = 0;
  std::size_t kept_bytes_ = 0;  // Otherwise kept_ has the start of a frame, up to its head's end.
  Bytes batch_;                 // The heads of a batch that are still to be delivered.
  net::ScratchPool::Buffer spare_;  // For a payload that has no payload_destination().
  static_assert(kFramePayloadBytes <= net::ScratchPool::kBytes);
  std::array<std::byte, sizeof(FramePrefix) + kMaxBatchHeadBytes> kept_;
  std::array<std::byte, kMaxBatchHeadBytes> batch_heads_;
  static_assert(kMaxFrameHeadBytes <= kMaxBatchHeadBytes);
};

}  // namespace farblock::fabric::tcp
