// Starts an endpoint's sends and one-sided operations, and completes them in posting order.
//
// send_queue.cpp starts single operations, atomic_posts.cpp and batch_posts.cpp start those of
// their kind, and completions.cpp ends them all.
#pragma once

#include <memory>

#include "fabric/core/batch.h"
#include "fabric/core/denials.h"
#include "fabric/core/progress_timer.h"
#include "fabric/core/rendezvous_sends.h"
#include "fabric/core/slices.h"
#include "fabric/core/strict_order.h"
#include "fabric/memory/rkey_cache.h"

namespace farblock::fabric::detail {

enum class OpKind : std::uint8_t {
  kSend,
  kTagged,
  kActive,
  kWrite,
  kWriteWithImmediate,
  kWriteWord,
  kCompareSwap,
  kFetchAdd,
  kRead,
  kFlush,
  kSync,
};

constexpr bool is_atomic(OpKind kind) {
  return kind == OpKind::kCompareSwap || kind == OpKind::kFetchAdd;
}

/// The right that an operation on a region needs.
constexpr Access access_for(OpKind kind) {
  if (kind == OpKind::kSync) return Access::kLocal;
  if (is_atomic(kind)) return Access::kReadWrite;
  return kind == OpKind::kRead ? Access::kRead : Access::kWrite;
}

/// A post, as the caller made it.
struct OpRequest {
  OpKind kind;
  Post post;
  std::span<const Slice> slices;
  Bytes header;
  const RemoteRegion* region = nullptr;
  std::uint64_t offset_bytes = 0;
  std::uint64_t value = 0;     ///< The tag, the immediate, the word, or the length of a sync.
  std::uint64_t expected = 0;  ///< Of a compare-and-swap.
};

class SendQueue {
 public:
  SendQueue(ConnectionState& connection, ControlFrameQueue& control_frames, RkeyCache& rkeys)
      : rendezvous(connection, control_frames),
        connection_(connection),
        control_frames_(control_frames),
        rkeys_(rkeys) {}

  /// Call it before the first post.
  void set_depth(std::uint32_t depth);
  /// Call it before the first post. No operation then takes effect before an earlier one.
  void keep_strict_order();
  /// Lets operations start, with this much credit for messages.
  void start(std::uint32_t credit_bytes);

  Errc post(const OpRequest& request) {
    return connection_.takes_posts() ? enqueue(request) : Errc::kDisconnected;
  }
  // Fast paths for the two posts of a block request. They take a third of post()'s instructions.
  inline Errc post_active(Bytes header, std::span<const Slice> payload, Post post);
  inline Errc post_write(std::span<const Slice> source, const RemoteRegion& region,
                         std::uint64_t offset_bytes, Post post);
  Errc post_atomic(const Atomic& change, const RemoteRegion& region, std::uint64_t offset_bytes,
                   Post post);
  /// Returns false, and has changed nothing, unless the link can finish it within this call.
  bool try_atomic(const Atomic& change, const RemoteRegion& region, std::uint64_t offset_bytes,
                  std::uint64_t& old_value);
  /// `kind` is kRead or kWrite.
  Errc post_batch(OpKind kind, std::span<const BatchRange> ranges, Post post);
  /// Starts the operations that were waiting for the link, an rkey, credit or a fence.
  void resume();

  static bool owns(WorkId id) { return (static_cast<std::uint64_t>(id) & 1) != 0; }
  void on_done(WorkId id) { finish_part(at(static_cast<std::uint64_t>(id) >> 1)); }
  // These two return false if the frame is malformed.
  bool on_frame(const wire::Prefix& prefix, Bytes payload);
  bool on_old_value(std::uint32_t token, Bytes fields);
  /// Where the payload of a kReadData belongs. Null unless that is one contiguous range.
  std::byte* payload_destination(std::uint32_t token, std::size_t payload_bytes);
  /// The same for a later kReadData, if it holds a whole range of a batch.
  std::optional<std::span<std::byte>> look_ahead(std::uint32_t token, std::size_t payload_bytes);

  void deliver();
  void fail_all(Errc status);

  [[nodiscard]] bool uses_abandoned_memory();
  [[nodiscard]] bool empty() const { return head_ == tail_; }
  [[nodiscard]] std::uint64_t posted() const { return tail_; }
  [[nodiscard]] std::uint64_t retired() const { return head_; }
  [[nodiscard]] Duration stalled_for(TimePoint now);

  RendezvousSends rendezvous;

 private:
  struct Op {
    Arguments arguments;
    Post post;
    std::uint64_t size_bytes;
    std::uint64_t offset_bytes;
    std::uint64_t value;        // An atomic's operand, and then its result.
    std::uint64_t expected;     // Of a compare-and-swap.
    std::uint64_t moved_bytes;  // The progress of a transfer in frames.
    CachedRkey* rkey;
    Batch* batch;                       // Null again once it is retired.
    RendezvousSends::Send* large_send;  // If set, RendezvousSends reports the completion.
    std::uint32_t parts;                // Pending work and answers, plus one until it has started.
    OpKind kind;
    bool awaits_answer;
    bool moved;   // All its data has been handed to the link.
    bool denied;  // Its region was withdrawn. Cleared when it is reported.
  };

  struct AwaitedRange {
    Op* op = nullptr;
    std::uint32_t range = 0;
    std::span<std::byte> rest;  // Empty if the token names no such range.
  };

  Op& at(std::uint64_t sequence) { return ops_[sequence & mask_]; }
  [[nodiscard]] WorkId next_id() const { return WorkId{next_ << 1 | 1}; }
  [[nodiscard]] Errc validate(const OpRequest& request, std::uint64_t& size_bytes) const;
  [[nodiscard]] bool has_room() const { return tail_ - head_ + rendezvous.slots() < depth_; }
  Errc enqueue(const OpRequest& request);
  inline Op& append(const OpRequest& request, std::uint64_t size_bytes);
  inline void end_post(const Op& op, std::uint64_t sequence);

  [[nodiscard]] inline bool can_take_fast_path(Post post) const;
  inline bool send_header_at_once(Bytes header, Post post);
  inline bool write_at_once(const Slice& source, const RemoteRegion& region,
                            std::uint64_t offset_bytes, Post post);
  bool write_frame_at_once(const Slice& source, CachedRkey& rkey, std::uint64_t offset_bytes,
                           Post post);
  inline CachedRkey* ready_for_atomic(const RemoteRegion& region, std::uint64_t offset_bytes);
  inline bool atomic_at_once(const Atomic& change, const RemoteRegion& region,
                             std::uint64_t offset_bytes, Post post);
  inline void note_started(OpKind kind, Post post, std::uint64_t size_bytes, CachedRkey* rkey,
                           Posted posted);

  // These start the operation `next_`. They return false if it must wait, and are called again.
  bool start_next();
  bool passes_fence();
  bool passes_strict_order(const Op& op);
  bool wait_for_settle();
  bool start_message(Op& op);
  bool start_remote(Op& op);
  [[nodiscard]] bool carries_immediate(const Op& op) const;
  bool may_go_direct();
  bool start_direct(Op& op);
  bool start_atomic(Op& op);
  bool start_empty_read(Op& op);
  bool start_batch(Op& op);
  bool start_run(Op& op, Batch::Run& run);
  bool start_direct_range(Op& op, Import& region, const BatchRange& range);
  bool start_framed_range(Op& op, const Batch::Run& run, const BatchRange& range);
  bool write_in_frames(Op& op);
  bool send_write_frames(Op& op, std::span<const Slice> source, const wire::Range& target,
                         std::uint64_t& sent_bytes);
  bool ask_owner(Op& op, wire::Type type, Bytes fields = {}, std::uint8_t flags = 0);
  bool on_unusable_rkey(Op& op, const CachedRkey& rkey, Errc status);
  bool on_withdrawn(Op& op);
  bool deny(Op& op);
  bool on_posted(Op& op, Posted posted);
  bool send(Op& op, const Frame& frame) {
    return on_posted(op, connection_.send_frame(next_id(), frame));
  }

  void finish_part(Op& op);
  Op* awaiting(std::uint32_t token);
  Op* reading(std::uint32_t token, std::size_t payload_bytes);
  [[nodiscard]] bool names_range(std::uint32_t token) const {
    return static_cast<std::uint32_t>(token - head_) >= kMaxDepth;
  }
  AwaitedRange awaited_range(std::uint32_t token);
  bool on_range_answer(const wire::Prefix& prefix, Bytes payload);
  void retire(Errc status);
  void release_batch(Op& op);
  [[gnu::cold]] bool fails_by_denial(Op& op, std::uint64_t sequence);
  void update_fast_path() { allows_fast_path_ = started_ && !paused_ && !order_; }

  ConnectionState& connection_;
  ControlFrameQueue& control_frames_;
  RkeyCache& rkeys_;
  std::unique_ptr<Op[]> ops_;
  std::uint64_t mask_ = 0;
  std::uint32_t depth_ = 0;
  // Sequence numbers: head_ <= next_ <= tail_.
  std::uint64_t head_ = 0;
  std::uint64_t next_ = 0;
  std::uint64_t tail_ = 0;
  std::uint64_t running_ = 0;               // Started, and not finished.
  std::uint64_t last_fenced_ = UINT64_MAX;  // The latest operation that has passed a fence.
  std::uint64_t last_awaited_ = 0;          // One past the latest read or flush.
  std::uint64_t last_denied_ = 0;           // No operation from this one on has been denied.
  std::uint32_t atomics_at_owner_ = 0;      // In frames, which one-sided work can pass.
  std::uint32_t awaited_ranges_ = 0;        // Of batches: the owner has been asked for them.
  std::uint64_t credit_bytes_ = 0;
  bool started_ = false;
  bool paused_ = false;  // The peer is keeping too many active messages.
  bool immediates_paused_ = false;
  bool allows_fast_path_ = false;
  bool unflushed_ = false;         // A write or send may not have taken effect yet.
  bool owner_has_writes_ = false;  // One of them went in frames, which one-sided work can pass.
  bool settling_ = false;
  Denials denials_;
  std::unique_ptr<StrictOrder> order_;  // Null on a plain Endpoint.
  ProgressTimer progress_;
  Pool<Batch> batches_;
};

[[gnu::always_inline]] inline SendQueue::Op& SendQueue::append(const OpRequest& request,
                                                               std::uint64_t size_bytes) {
  Op& op = at(tail_++);
  op.arguments.slices = request.slices;
  op.arguments.header = request.header;
  op.post = request.post;
  op.size_bytes = size_bytes;
  op.offset_bytes = request.offset_bytes;
  op.value = request.value;
  op.expected = request.expected;
  op.moved_bytes = 0;
  op.rkey = request.region != nullptr ? &rkeys_.acquire(request.region->key) : nullptr;
  op.large_send = nullptr;
  op.parts = 1;
  op.kind = request.kind;
  op.awaits_answer = op.moved = false;
  return op;
}

// Sees to an operation that has ended within its post.
[[gnu::always_inline]] inline void SendQueue::end_post(const Op& op, std::uint64_t sequence) {
  if (op.parts != 0 || head_ != sequence) return;
  if (op.post.silent && !denials_.any()) {
    retire(Errc::kOk);
  } else {
    connection_.schedule();
  }
}

inline bool SendQueue::can_take_fast_path(Post post) const {
  return next_ == tail_ && allows_fast_path_ && !post.fence && has_room();
}

inline void SendQueue::note_started(OpKind kind, Post post, std::uint64_t size_bytes,
                                    CachedRkey* rkey, Posted posted) {
  unflushed_ = true;
  const bool first_to_end = posted == Posted::kDone && empty();
  Op& op = at(next_);
  tail_ = ++next_;
  if (first_to_end && post.silent) {
    ++head_;
    return;
  }
  op.post = post;
  op.size_bytes = size_bytes;
  op.moved_bytes = 0;
  op.rkey = rkey;
  op.large_send = nullptr;
  op.parts = posted == Posted::kPending ? 1 : 0;
  op.kind = kind;
  op.awaits_answer = false;
  running_ += op.parts;
  if (rkey != nullptr) ++rkey->users;
  if (first_to_end) connection_.schedule();
}

inline bool SendQueue::send_header_at_once(Bytes header, Post post) {
  if (!can_take_fast_path(post) || header.size() > kMaxHeaderBytes) return false;
  static constexpr wire::Prefix kPrefix{wire::Type::kActive};
  const Posted posted = connection_.send_frame(next_id(), {bytes_of(kPrefix), header});
  if (posted == Posted::kBusy) return false;
  note_started(OpKind::kActive, post, 0, nullptr, posted);
  return true;
}

[[gnu::always_inline]] inline bool SendQueue::write_at_once(const Slice& source,
                                                            const RemoteRegion& region,
                                                            std::uint64_t offset_bytes, Post post) {
  const std::size_t size_bytes = source.size_bytes;
  CachedRkey* const rkey = rkeys_.last_used(region.key);
  if (!can_take_fast_path(post) || rkey == nullptr || size_bytes == 0 ||
      size_bytes > kMaxTransferBytes || !connection_.domain().reaches({&source, 1}) ||
      !allows(region.access, Access::kWrite) ||
      !within(offset_bytes, size_bytes, region.size_bytes) ||
      rkey->check(offset_bytes, size_bytes, Access::kWrite) != Errc::kOk) {
    return false;
  }
  if (!rkey->direct) return write_frame_at_once(source, *rkey, offset_bytes, post);
  if (owner_has_writes_ || atomics_at_owner_ != 0) return false;
  const Posted posted = connection_.with_link([&](Link& link) {
    return link.write(next_id(), {{&source, 1}, size_bytes, rkey->direct.get(), offset_bytes});
  });
  if (posted > Posted::kPending) return false;
  if (posted == Posted::kPending)
    at(next_).arguments.count_use(source, connection_.argument_store());
  note_started(OpKind::kWrite, post, size_bytes, rkey, posted);
  return true;
}

// A link that refuses a post may have ended the connection. That post is still queued, so that its
// completion brings the cause.

inline Errc SendQueue::post_active(Bytes header, std::span<const Slice> payload, Post post) {
  if (!connection_.takes_posts()) return Errc::kDisconnected;
  if (payload.empty() && send_header_at_once(header, post)) return Errc::kOk;
  return enqueue({OpKind::kActive, post, payload, header});
}

[[gnu::always_inline]] inline Errc SendQueue::post_write(std::span<const Slice> source,
                                                         const RemoteRegion& region,
                                                         std::uint64_t offset_bytes, Post post) {
  if (!connection_.takes_posts()) return Errc::kDisconnected;
  if (source.size() == 1 && write_at_once(source[0], region, offset_bytes, post)) return Errc::kOk;
  return enqueue({OpKind::kWrite, post, source, {}, &region, offset_bytes});
}

}  // namespace farblock::fabric::detail
