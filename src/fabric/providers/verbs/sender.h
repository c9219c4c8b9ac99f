// The sending half of a link: it turns frames and transfers into one chain of work requests.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "fabric/provider.h"
#include "fabric/providers/verbs/completion_queue.h"
#include "fabric/providers/verbs/credits.h"
#include "fabric/providers/verbs/memory.h"
#include "fabric/providers/verbs/queue_pair.h"
#include "fabric/providers/verbs/send_queue_accounting.h"
#include "fabric/providers/verbs/splitter.h"
#include "fabric/providers/verbs/wire.h"

namespace farblock::fabric::verbs {

struct VerbsImport final : Import {
  std::uint64_t address = 0;
  std::uint32_t remote_key = 0;
};

/// Thread: its worker's. It must outlive the queue pair. After create() it does not allocate.
class Sender {
 public:
  /// `seat` is the link's, for the tags of its work requests.
  static Result<std::unique_ptr<Sender>> create(const Adapter& adapter, const SendLimits& limits,
                                                std::uint32_t seat, Credits& credits,
                                                Counters& counters);
  Sender(const Adapter& adapter, const SendLimits& limits, std::uint32_t seat, Credits& credits,
         Counters& counters);

  // As Link's. They only add to the chain.
  Posted send(const Frame& frame);
  Posted write(WorkId id, const Transfer& transfer);
  Posted read(WorkId id, const Transfer& transfer);
  Posted write_word(const Import& region, std::uint64_t offset_bytes, std::uint64_t word);

  [[nodiscard]] bool wants_doorbell() const {
    return next_request_ != chain_.data() || credits_.update_due();
  }
  /// Posts the chain with the credits that we owe, whose receives must be posted; an errno value.
  int ring_doorbell(ibv_qp* pair);

  /// Takes a successful completion, tells `sink` of the work that has ended, and goes on with a
  /// transfer that did not fit at once.
  void complete(std::uint32_t number, LinkEvents& sink);
  /// Keeps a complete() that is under way from touching the memory of any more work.
  void drop_work();

 private:
  /// A piece of a read that lands in the staging buffer.
  struct Staged {
    ByteRing::Piece from;
    std::byte* to = nullptr;
    std::uint32_t size_bytes = 0;
  };

  /// What is to be done when a work request has ended.
  struct Entry {
    WorkId id{};
    const Staged* staged = nullptr;
    std::uint32_t buffer_bytes = 0;
    bool ends_work = false;
  };

  /// The transfer that is being cut into work requests. Nothing else is taken until it all has.
  struct Job {
    bool active = false;
    WorkId id{};
    bool is_read = false;
    std::uint64_t size_bytes = 0;
    std::uint64_t remote_address = 0;
    std::uint32_t remote_key = 0;
    std::optional<std::uint32_t> immediate;  // Until it is in the chain.
    Splitter rest;
  };

  [[nodiscard]] bool has_slot() const;
  [[nodiscard]] bool takes_work() const;
  Posted start(WorkId id, const Transfer& transfer, bool is_read);
  void start_job(WorkId id, const Transfer& transfer, bool is_read);
  void resume_job();
  void add_direct_piece();
  bool add_staged_piece();
  void add_piece(ibv_send_wr& request, const Staged* staged, std::uint32_t size_bytes);
  bool add_immediate_message();
  std::byte* add_message(MessageKind kind, std::size_t head_bytes, std::size_t payload_bytes);
  std::byte* add_bytes(ibv_wr_opcode opcode, std::uint32_t size_bytes, std::uint32_t spare_bytes);
  std::byte* add_pinned_bytes(ibv_wr_opcode opcode, std::uint32_t size_bytes,
                              std::uint32_t spare_bytes);
  void copy_payload(std::byte* place, const Frame& frame);
  void unstage(const Staged& staged);

  ibv_send_wr& begin_request(ibv_wr_opcode opcode);
  void add_range(ibv_send_wr& request, const ibv_sge& range);
  [[nodiscard]] ibv_sge range_of(const Slice& slice) const;
  void end_transfer(ibv_send_wr& request, const Entry& entry, std::uint32_t size_bytes,
                    bool is_read);
  void signal(ibv_send_wr& request);

  const Adapter& adapter_;
  const SendLimits limits_;
  const bool iwarp_;
  const std::uint64_t tag_;  // With no number.
  Credits& credits_;
  Counters& counters_;

  PinnedBuffer buffer_;
  ByteRing buffer_ring_;
  PinnedBuffer staging_;  // iWARP only.
  ByteRing staging_ring_;
  std::vector<Staged> staged_;  // By the request's number, modulo the depth.
  SendLedger<Entry> ledger_;

  // The chain fills these three from their starts, which so stay in the cache. A request keeps the
  // fields that its opcode does not use from the last one in its place.
  std::vector<ibv_send_wr> chain_;
  std::vector<ibv_sge> ranges_;
  std::unique_ptr<std::byte[]> inline_data_;  // The doorbell copies it, so it is not pinned.
  ibv_send_wr* next_request_;
  ibv_sge* next_range_;
  const ibv_sge* last_first_range_;  // A request may start here, but not later.
  std::byte* next_inline_;
  MessageHeader* last_header_ = nullptr;  // In the chain.
  Job job_;
};

}  // namespace farblock::fabric::verbs
