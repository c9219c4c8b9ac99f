// A link's outgoing frames, packed into as few active messages as their order allows.
#pragma once

#include <array>
#include <cstdint>

#include "fabric/providers/ucx/io/message.h"
#include "fabric/providers/ucx/io/transfers.h"
#include "fabric/providers/ucx/ucp/ucp_endpoint.h"
#include "os/random.h"

namespace farblock::fabric::ucx {

/// UCX keeps a message until the transport has room for it, and the receiver takes nothing in
/// between its polls. So these few slots are all the flow control that a link needs.
class AmSender {
 public:
  AmSender(UcpEndpoint& endpoint, Transfers& transfers, Counters& counters)
      : endpoint_(endpoint), transfers_(transfers), counters_(counters) {}

  [[nodiscard]] std::uint64_t label() const { return label_; }
  void use_long_messages() { message_bytes_ = kMessageBytes; }

  /// Copies `frame`, to be sent once earlier writes are flushed. Returns false if it is full.
  bool add(const Frame& frame);
  /// Adds the message that ends the link. Returns false if there is no room.
  bool add_last() { return open_slot() != nullptr; }
  /// Forgets the messages that UCX has not been given.
  void drop_unsent() {
    sequence_ -= opened_ - sent_;
    opened_ = sent_;
  }

  /// Sends the messages whose writes are flushed, and frees the slots that UCX has finished with.
  void advance();
  [[nodiscard]] bool empty() const { return freed_ == opened_; }
  /// Grows whenever a slot is freed.
  [[nodiscard]] std::uint64_t progress_count() const { return sequence_ - (opened_ - freed_); }

 private:
  struct Slot {
    Request request;
    std::uint64_t after_writes = 0;
    std::size_t size_bytes = 0;
    std::array<std::byte, kMessageBytes> bytes;

    void append(Bytes more);
  };

  Slot& at(std::size_t index) { return slots_[index % slots_.size()]; }
  Slot* open_slot();
  Slot* slot_for(std::size_t size_bytes, std::uint64_t after_writes);

  UcpEndpoint& endpoint_;
  Transfers& transfers_;
  Counters& counters_;
  std::uint64_t label_ = os::random_id();
  std::size_t message_bytes_ = kRdmaMessageBytes;
  std::uint64_t sequence_ = 0;
  std::size_t freed_ = 0;
  std::size_t sent_ = 0;
  std::size_t opened_ = 0;
  std::array<Slot, 16> slots_;
};

}  // namespace farblock::fabric::ucx
