// A queue, at the target: takes its requests, moves their data and answers them.
#pragma once

#include <memory>
#include <vector>

#include "protocol/native/io.h"
#include "target/worker.h"

namespace farblock::target {

/// Requests are taken in during the fabric's poll, and worked on as a batch in advance(). After
/// construction nothing allocates but the naming of a region, and its share's lists as they grow.
/// Thread: its worker's.
class QueueLink final : private fabric::Handler {
 public:
  QueueLink(Worker& worker, Port& port, ConnectionId id, exports::QueueGrant admission,
            std::uint32_t depth, std::shared_ptr<Share> share, Gate::Pass pass);

  /// However it goes on from here, it retires once nothing of it can touch anything.
  void accept(fabric::Request& request);
  /// Takes no more requests, and closes when those that it has are answered.
  void drain();
  /// Drops the requests that the volume does not have yet, and answers none.
  void close();

  /// Whether any request got further.
  bool advance();
  /// After advance(): whether requests still wait for room. If not, it will ask to be activated.
  bool stays_active() { return active_ = !ready_.empty() || !starved_.empty() || draining_; }
  static void on_volume_done(volume::Request& request);

  [[nodiscard]] std::uint64_t session() const { return admission_.session; }
  [[nodiscard]] const std::shared_ptr<Share>& share() const { return share_; }

  // For the Lender.
  [[nodiscard]] bool is_starved() const { return !starved_.empty(); }
  /// Whether other sessions have kept one request from staging memory since the last call.
  bool is_kept_waiting();
  void take_loan(std::unique_ptr<Pool> reserve);

 private:
  enum class Stage : std::uint8_t {
    kFree,
    kNew,
    kPush,     // Its data is to be written to the initiator, and the response sent after it.
    kPull,     // Its data is to be read from the initiator.
    kPulling,  // Those reads are posted.
    kInVolume,
    kRespond,
  };

  struct Op : volume::Request {
    QueueLink* link = nullptr;
    Op* behind = nullptr;  // In a Line.
    protocol::Request wire{};
    Stage stage = Stage::kFree;
    bool borrows = false;
    bool cause_logged = false;       // Of its failure.
    std::uint64_t failed_syncs = 0;  // The volume's count, for the response.
    TimePoint arrived;               // If it is timed.
    std::optional<Share::Ticket> block;
    std::span<protocol::Segment> remote;  // Checked, and none is empty.
    // Where the data is at our end, and how far it has been posted.
    const fabric::Region* local = nullptr;
    std::uint64_t local_offset_bytes = 0;
    std::size_t posted_segments = 0;
    SegmentLists::List list;  // If it has several segments.
    protocol::Segment only_segment{};
    iovec only_piece{};
  };

  class Line {
   public:
    [[nodiscard]] bool empty() const { return front_ == nullptr; }
    [[nodiscard]] Op& front() const { return *front_; }
    void push(Op& op) {
      op.behind = nullptr;
      (empty() ? front_ : back_->behind) = &op;
      back_ = &op;
    }
    void push_front(Op& op) {
      if (empty()) back_ = &op;
      op.behind = std::exchange(front_, &op);
    }
    Op& pop() { return *std::exchange(front_, front_->behind); }

   private:
    Op* front_ = nullptr;
    Op* back_ = nullptr;
  };

  struct NamedRegion {
    fabric::RemoteRegion region;  // Has no size and no rights until it is named.
    std::uint32_t users = 0;
  };

  // Taking requests in, and the connection's end; in queue_link.cpp.
  void on_message(fabric::Endpoint& endpoint, fabric::Message& message) override;
  void name_region(Bytes header);
  void take_extent();
  Errc take_segments(Op& op, Bytes& header, Bytes& payload);
  void take_inline_data(Op& op, Bytes data);
  void report_failure(const Op& op, std::string_view why);
  void expel(std::string_view why);
  void on_error(fabric::Endpoint& endpoint, const Error& error) override;
  void on_closed(fabric::Endpoint& endpoint) override;
  void retire_if_quiet();

  // Working on them; in queue_link_io.cpp. False: the endpoint has no room.
  void make_ready(Op& op, Stage stage);
  void activate();
  bool step(Op& op);
  bool begin(Op& op);
  // By measurement. More only waits for memory, as the processor's own prefetcher does as well.
  static constexpr std::size_t kPrefetchBytes = 1024;
  static constexpr std::size_t kPrefetchBytesAfterCopy = 2048;
  void prefetch_next(std::size_t most_bytes) const;
  void look_up_pages() const;
  bool borrow(Op& op);
  bool has_all_pages(Op& op);
  Errc give_back(std::span<const protocol::Segment> segments);
  bool take_staging(Op& op);
  void drop_staging(Op& op);
  bool read_in_place(Op& op);
  void begin_staged(Op& op);
  void start_on_volume(Op& op);
  void judge_sync(Op& op);
  void finish_on_volume(Op& op);
  bool post_transfers(Op& op);
  bool respond(Op& op);
  void count(const Op& op);
  bool accepted(Errc status);
  void on_completion(fabric::Endpoint& endpoint, const fabric::Completion& completion) override;
  void free(Op& op);
  /// Whether the volume's write mark counts it.
  [[nodiscard]] bool may_change_volume(const Op& op) const {
    return block::changes_volume(op.wire.opcode) && bounds_.writable;
  }

  Worker& worker_;
  Port& port_;
  const ConnectionId id_;
  const exports::QueueGrant admission_;
  block::Bounds bounds_;
  const fabric::Region* ram_ = nullptr;  // Null unless the volume is in RAM.
  volume::MappedFile* const mapped_file_;
  Bytes copied_from_;  // The volume's bytes, if it is this thread that copies them.
  const std::shared_ptr<Share> share_;
  block::IoStats& tally_;
  block::LatencySampler sampler_;
  const Gate::Pass pass_;

  fabric::Endpoint* endpoint_ = nullptr;  // Null once it has closed.
  bool open_ = false;
  bool draining_ = false;
  bool active_ = false;
  bool one_sided_ = false;
  bool may_borrow_ = false;
  bool seen_starved_ = false;  // By the Lender, and none has been fed since.
  std::uint64_t failures_ = 0;

  std::vector<Op> ops_;
  std::vector<Op*> free_;
  Line ready_;
  Line starved_;  // For staging memory.
  std::vector<NamedRegion> regions_;
};

}  // namespace farblock::target
