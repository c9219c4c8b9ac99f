// The sending half of a link: it turns frames and transfers into one chain of work requests.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "fabric/provider.h"
#include "fabric/verbs/completion_queue.h"
#include "fabric/verbs/credits.h"
#include "fabric/verbs/memory.h"
#include "fabric/verbs/queue_pair.h"
#include "fabric/verbs/send_ledger.h"
#include "fabric/verbs/splitter.h"
#include "fabric/verbs/wire.h"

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

  /// Posts the chain with the credits that we owe, whose receives must be posted; an errno value.
  int ring_doorbell(ibv_qp* pair);

  /// Takes a successful completion. Call next_done() until it gives nothing, and then resume().
  void complete(std::uint32_t number) { ledger_.complete(number); }
  std::optional<WorkId> next_done();
  /// Goes on with a transfer that did not fit at once.
  void resume();

 private:
  /// What is to be done when a work request has ended.
  struct Entry {
    std::optional<WorkId> ends;
    ByteRing::Piece buffer;
    ByteRing::Piece staging;
    Slice staged_for;
  };

  /// The transfer that is being cut into work requests. Nothing else is taken until it all has.
  struct Job {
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
  void add_direct_piece();
  bool add_staged_piece();
  void add_piece(ibv_send_wr& request, Entry entry, std::size_t size_bytes);
  bool add_immediate_message();
  std::byte* add_message(MessageKind kind, std::size_t head_bytes, std::size_t payload_bytes);

  ibv_send_wr& begin_request(ibv_wr_opcode opcode);
  void add_range(ibv_send_wr& request, const ibv_sge& range);
  void end_request(ibv_send_wr& request, const Entry& entry, const SendCost& cost);
  void signal(ibv_send_wr& request);

  const Adapter& adapter_;
  const SendLimits limits_;
  const bool iwarp_;
  const std::uint32_t seat_;
  Credits& credits_;
  Counters& counters_;

  PinnedBuffer buffer_;
  ByteRing buffer_ring_;
  PinnedBuffer staging_;  // iWARP only.
  ByteRing staging_ring_;
  SendLedger<Entry> ledger_;

  std::vector<ibv_send_wr> chain_;
  std::vector<ibv_sge> ranges_;
  MessageHeader* last_header_ = nullptr;  // In the chain.
  Job job_;
};

}  // namespace farblock::fabric::verbs
