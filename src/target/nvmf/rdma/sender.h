// The sending half of an NVMe/RDMA connection: it turns transfers and responses into one chain of
// work requests, and never posts more than the send queue holds.
#pragma once

#include <cstring>
#include <optional>
#include <vector>

#include "net/rdma/api.h"
#include "net/rdma/queues/send_queue_accounting.h"
#include "protocol/nvme/command.h"

namespace farblock::target::nvmf::rdma {

namespace api = net::rdma::api;

/// Says what has ended with a work request. The sender only hands it back.
struct Token {
  enum class Kind : std::uint8_t { kNone, kStagingBuffer, kRequest, kParameters };

  std::uint64_t value = 0;
  Kind kind = Kind::kNone;
};

/// Data that is not registered for the channel, and so passes through its buffer in pieces.
struct CopiedTransfer {
  bool is_read = false;
  std::span<std::byte> local;  ///< For a read it is not empty, and is in use until `token` is back.
  nvme::Sgl sgl;
  std::optional<nvme::Completion> completion;  ///< It follows the data of a write.
  Token token;
  std::vector<std::byte> storage;  ///< Optional: holds `local` of a write.
};

struct SendCounts {
  std::uint64_t work_requests = 0;
  std::uint64_t doorbells = 0;
  std::uint64_t signalled = 0;
  std::uint64_t writes = 0;
  std::uint64_t reads = 0;
  std::uint64_t invalidations = 0;
  std::uint64_t copied_bytes = 0;
};

/// Thread: its worker's. Only copy() allocates.
class Sender {
 public:
  /// What to ask of the channel, for a queue of `entries`.
  static api::AcceptOptions options_for(std::uint32_t entries, bool isolated);
  /// Borrows the channel.
  Sender(api::Channel& channel, const api::Accepted& accepted);

  /// Whether one transfer and one response may be added.
  [[nodiscard]] bool has_room() const { return accounting_.free_slots() >= 2 && waiting_.empty(); }

  // These three need has_room(). Registered memory stays in use until a later token is back.
  void write(Bytes local, std::uint32_t key, const nvme::Sgl& sgl) {
    ++counts_.writes;
    add(transfer(api::Work::Kind::kWrite, local, key, sgl), {}, {});
  }
  void read(Bytes local, std::uint32_t key, const nvme::Sgl& sgl, Token token) {
    ++counts_.reads;
    add(transfer(api::Work::Kind::kRead, local, key, sgl), {token.value, token.kind},
        {.moved_bytes = static_cast<std::uint32_t>(local.size()),
         .awaited = true,
         .must_signal = signals_reads_});
  }
  /// `sgl` is the command's. Only a response with a token asks for a completion.
  void respond(const nvme::Completion& completion, const nvme::Sgl& sgl, Token token) {
    const bool awaited = token.kind != Token::Kind::kNone;
    add(response(completion, sgl), {token.value, token.kind},
        {.moved_bytes = awaited ? sgl.length_bytes() : 0, .awaited = awaited});
  }

  /// Needs no room: the transfer waits behind the earlier ones until there is some.
  void copy(CopiedTransfer copied);
  [[nodiscard]] std::size_t waiting_count() const { return waiting_.size(); }
  [[nodiscard]] std::size_t waiting_bytes() const;

  /// Posts the chain.
  void submit();
  /// Returns whether the host's device has confirmed all that was added. If not, it sees to it that
  /// a completion will come.
  bool confirm_all();

  /// Takes a completion, and passes the tokens of all that has ended to `on_done`.
  void complete(std::uint32_t number, const auto& on_done) {
    accounting_.complete(number);
    while (const std::optional<Entry> entry = accounting_.retire()) {
      if (entry->is_piece) [[unlikely]]
        end_piece();
      if (entry->kind != Token::Kind::kNone) on_done(Token{entry->value, entry->kind});
    }
    if (!waiting_.empty()) [[unlikely]]
      resume();
  }
  [[nodiscard]] bool wants_submit() const { return chain_end_ != chain_.data(); }

  /// Once the channel has closed, passes every token that is left to `on_dropped`.
  void abandon(const auto& on_dropped) {
    accounting_.abandon();
    while (const auto entry = accounting_.retire()) on_dropped(Token{entry->value, entry->kind});
    for (const CopiedTransfer& copied : std::exchange(waiting_, {})) on_dropped(copied.token);
  }

  [[nodiscard]] const SendCounts& counts() const { return counts_; }

 private:
  struct Entry {
    std::uint64_t value = 0;
    Token::Kind kind = Token::Kind::kNone;
    bool is_piece = false;
  };

  /// The part of a CopiedTransfer that one work request moves.
  struct Piece {
    net::rdma::ByteRing::Piece place;
    std::span<std::byte> destination;  // Empty for a write.
  };

  static api::Work transfer(api::Work::Kind kind, Bytes local, std::uint32_t key,
                            const nvme::Sgl& sgl) {
    return {local.data(), static_cast<std::uint32_t>(local.size()), key, sgl.address, sgl.key(),
            kind};
  }

  api::Work response(const nvme::Completion& completion, const nvme::Sgl& sgl) {
    std::byte* const place = responses_ + (accounting_.next_number() & mask_) * sizeof completion;
    std::memcpy(place, &completion, sizeof completion);
    const bool invalidates = sgl.type() == nvme::Sgl::kKeyedInvalidate;
    counts_.invalidations += invalidates ? 1 : 0;
    return {
        place,       sizeof completion,
        buffer_key_, 0,
        sgl.key(),   invalidates ? api::Work::Kind::kSendAndInvalidate : api::Work::Kind::kSend};
  }

  void add(const api::Work& work, const Entry& entry, const net::rdma::SendCost& cost) {
    api::Work& added = *chain_end_++ = work;
    if (accounting_.add(entry, cost)) signal(added);
  }
  void signal(api::Work& work) {
    work.signalled = true;
    ++counts_.signalled;
  }

  void resume();
  bool add_piece(CopiedTransfer& copied);
  void end_piece();

  api::Channel& channel_;
  const std::uint32_t mask_;  // The depth, less one.
  const bool signals_reads_;
  // The channel's buffer has a response for each slot, and then the ring for the pieces.
  const std::uint32_t buffer_key_;
  std::byte* const responses_;
  const std::span<std::byte> ring_memory_;
  net::rdma::ByteRing ring_;
  net::rdma::SendQueueAccounting<Entry> accounting_;
  std::vector<api::Work> chain_;
  api::Work* chain_end_;

  std::vector<CopiedTransfer> waiting_;
  std::vector<Piece> pieces_;  // Those in flight, by their numbers modulo the depth.
  std::uint32_t oldest_piece_ = 0;
  std::uint32_t next_piece_ = 0;
  SendCounts counts_;
};

}  // namespace farblock::target::nvmf::rdma
