// Turns a connection's data and completions into PDUs.
#pragma once

#include <list>
#include <optional>
#include <vector>

#include "protocol/nvme/tcp_pdu.h"
#include "target/nvmf/io_queue.h"
#include "target/nvmf/tcp/outbox.h"
#include "target/nvmf/tcp/send_buffer.h"

namespace farblock::target::nvmf::tcp {

/// A `send` function is for the I/O path: it allocates nothing, and returns false if the socket is
/// full. A `queue` function cannot refuse, and what it queues goes first.
/// Thread: its connection's.
class Sender {
 public:
  /// Borrows its arguments.
  Sender(net::Stream& stream, net::ScratchPool& scratch_pool, net::SplicePipePool& pipes,
         Outboxes& outboxes)
      : buffer(stream, scratch_pool, pipes), outbox(outboxes, buffer), stream_(stream) {}

  /// Whether send_response() may be called.
  bool has_room() { return backlog_.empty() && buffer.reserve(nvme::tcp::kMaxEncodedBytes); }
  void send_response(const nvme::Completion& completion) {
    buffer.commit(format_.encode_response(buffer.tail(), completion));
  }
  bool send_ready_to_transfer(Le16 command_id, std::uint16_t tag, std::uint32_t length_bytes);
  /// After false, the next call must be for the same read. After true, it has room for the response
  /// and may have taken the read's `buffer`. With `completes`, the last PDU stands for that
  /// response.
  bool send_data(Request& read, bool completes);

  /// All later PDUs have this format.
  void queue_init_response(const nvme::tcp::Format& format);
  void queue_response(const nvme::Completion& completion);
  void queue_ready_to_transfer(Le16 command_id, std::uint16_t tag, std::uint32_t length_bytes);
  void queue_data(Le16 command_id, Bytes data, bool completes);
  void queue_termination(const nvme::tcp::Fault& fault, Bytes header);
  void queue_text(std::string_view text);
  /// Whether more is queued than a host that reads its answers can cause.
  [[nodiscard]] bool is_overrun() const;

  /// Sends as much as the stream takes.
  void flush();
  [[nodiscard]] bool has_sent_all() const {
    return backlog_.empty() && buffer.unsent_bytes() == 0 && !buffer.is_blocked();
  }

  SendBuffer buffer;
  Outbox outbox;

 private:
  std::size_t encode_data(std::byte* out, Le16 command_id, Bytes data, std::size_t offset_bytes,
                          bool completes) const;
  bool is_copied(std::size_t size_bytes, bool is_staged);
  bool send_copies(const Request& read, bool completes);
  void end_packet_before(std::size_t size_bytes);
  bool may_splice(std::size_t size_bytes);
  template <typename Encode>
  void queue(std::size_t data_bytes, Encode encode);

  net::Stream& stream_;
  nvme::tcp::Format format_;
  std::size_t read_offset_bytes_ = 0;          // What send_data() has taken of its present read.
  std::optional<bool> may_splice_;             // Decided at the first read that could be spliced.
  std::list<std::vector<std::byte>> backlog_;  // Whole PDUs.
  std::size_t backlog_bytes_ = 0;
};

}  // namespace farblock::target::nvmf::tcp
