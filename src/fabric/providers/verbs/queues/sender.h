// The sending half of a link: it turns frames and transfers into one chain of work requests.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "fabric/provider.h"
#include "fabric/providers/verbs/common.h"
#include "fabric/providers/verbs/queues/credits.h"
#include "fabric/providers/verbs/queues/splitter.h"
#include "fabric/providers/verbs/registration.h"
#include "fabric/providers/verbs/wire.h"

namespace farblock::fabric::verbs {

struct VerbsImport final : Import {
  std::uint64_t address = 0;
  std::uint32_t rkey = 0;
};

/// Thread: its worker's. It must outlive the queue pair. Posts and completions do not allocate.
class Sender {
 public:
  /// `link_index` goes into the WorkTag of each work request.
  Sender(const ProtectionDomain& pd, const SendLimits& limits, std::uint32_t link_index,
         Credits& credits, Counters& counters);
  /// Call it once, before any post.
  Result<> allocate_buffers();

  // These behave as those of Link, but only add to the chain.
  Posted send(const Frame& frame);
  Posted write(WorkId id, const Transfer& transfer) { return start(id, transfer, false); }
  Posted read(WorkId id, const Transfer& transfer) { return start(id, transfer, true); }
  Posted write_word(const Import& region, std::uint64_t offset_bytes, std::uint64_t word);
  Posted atomic(WorkId id, const Import& region, std::uint64_t offset_bytes, const Atomic& change,
                std::uint64_t& old_value);

  [[nodiscard]] bool wants_doorbell() const {
    return next_request_ != chain_.data() || credits_.update_due();
  }
  /// Posts the chain with the credits we owe, whose receives must be posted. Returns errno, or 0.
  int ring_doorbell(ibv_qp* pair);

  /// Handles a successful completion: reports the finished work, and resumes a split transfer.
  void complete(std::uint32_t number, LinkEvents& events);
  /// Keeps a complete() that is under way from touching the memory of any more work.
  void drop_work();

 private:
  /// A piece of a read that lands in the bounce buffer.
  struct BouncedRead {
    ByteRing::Piece from;
    std::byte* to = nullptr;
    std::uint32_t size_bytes = 0;
  };

  /// What is to be done when a work request has ended.
  struct Entry {
    WorkId id{};
    const BouncedRead* bounced = nullptr;
    std::uint32_t buffer_bytes = 0;
    bool ends_work = false;
    bool is_atomic = false;
    std::uint16_t result_offset_bytes = 0;  // Of an atomic's AtomicResult, in `buffer_`.
  };

  struct AtomicResult {
    std::uint64_t old_value;  // The device stores it.
    std::uint64_t* destination;
  };

  /// The transfer that is being split into work requests. No other post is accepted meanwhile.
  struct SplitTransfer {
    bool active = false;
    WorkId id{};
    bool is_read = false;
    std::uint64_t size_bytes = 0;
    std::uint64_t remote_address = 0;
    std::uint32_t rkey = 0;
    std::optional<std::uint32_t> immediate;  // Until it is in the chain.
    Splitter rest;
  };

  [[nodiscard]] bool has_slot() const;
  [[nodiscard]] bool takes_work() const { return !split_.active && has_slot(); }
  Posted start(WorkId id, const Transfer& transfer, bool is_read);
  void start_split(WorkId id, const Transfer& transfer, bool is_read);
  void resume_split();
  void add_direct_piece();
  bool add_bounced_piece();
  void add_piece(ibv_send_wr& request, const BouncedRead* bounced, std::uint32_t size_bytes);
  bool add_immediate_message();
  std::byte* add_message(MessageKind kind, std::size_t head_bytes, std::size_t payload_bytes);
  std::byte* add_bytes(ibv_wr_opcode opcode, std::uint32_t size_bytes, std::uint32_t spare_bytes);
  std::byte* add_pinned_bytes(ibv_wr_opcode opcode, std::uint32_t size_bytes,
                              std::uint32_t spare_bytes);
  void copy_payload(std::byte* out, const Frame& frame);
  void copy_bounced(const BouncedRead& bounced);

  ibv_send_wr& begin_request(ibv_wr_opcode opcode);
  void add_range(ibv_send_wr& request, const ibv_sge& range);
  [[nodiscard]] ibv_sge range_of(const Slice& slice) const;
  void end_transfer(ibv_send_wr& request, const Entry& entry, std::uint32_t size_bytes,
                    bool is_read);
  void signal(ibv_send_wr& request);

  const ProtectionDomain& pd_;
  const SendLimits limits_;
  const bool iwarp_;
  const std::uint64_t tag_;  // With no number.
  Credits& credits_;
  Counters& counters_;

  PinnedBuffer buffer_;
  ByteRing buffer_ring_;
  PinnedBuffer bounce_buffer_;  // iWARP only.
  ByteRing bounce_ring_;
  std::vector<BouncedRead> bounced_;  // By the request's number, modulo the depth.
  SendQueueAccounting<Entry> accounting_;

  // Each chain fills these three from the start, which therefore stays in the cache. A request
  // keeps the fields that its opcode does not use from the last one in its place.
  std::vector<ibv_send_wr> chain_;
  std::vector<ibv_sge> ranges_;
  std::unique_ptr<std::byte[]> inline_data_;  // The doorbell copies it, so it is not pinned.
  ibv_send_wr* next_request_;
  ibv_sge* next_range_;
  const ibv_sge* last_first_range_;  // A request may start here, but not later.
  std::byte* next_inline_;
  MessageHeader* last_header_ = nullptr;  // In the chain.
  SplitTransfer split_;
};

}  // namespace farblock::fabric::verbs
