// Passes a client's requests to a queue of the volume, split to fit the volume's limits.
#pragma once

#include <array>
#include <memory>
#include <vector>

#include "block/op.h"
#include "bridge/disk_attachment.h"
#include "bridge/worker.h"

namespace farblock::bridge {

/// What the disk's thread has decided for its forwarders.
struct IoPolicy {
  std::uint64_t size_bytes = 0;
  bool write_through = false;
  bool report_flush = false;  ///< The disk's thread wants to hear of the next flush.
  bool claimed = false;
  /// Without the claim, a write fails until this time. After it, a write waits for a new policy.
  TimePoint refuse_writes_until;
  bool paused = false;  ///< The owner must not call forward() or resume().
};

/// Data stays in the client's memory, unless there is a bounce buffer. The attachment's event_fd()
/// is signalled when wants_claim() or saw_flush() becomes true.
/// Thread: the worker's, but it is created and destroyed on the disk's.
class IoForwarder {
 public:
  /// The owner keeps it, and its data, valid until Owner::complete().
  struct Request {
    std::uint64_t offset_bytes;
    std::uint64_t size_bytes;
    block::Op op;
    bool unmap;
    Errc result = Errc::kOk;
    std::uint32_t parts = 1;  ///< Those in the queue, and one more while others may follow.
  };

  /// The source of the requests. These calls are indirect only after a failure.
  class Owner : public os::Poller {
   public:
    virtual void complete(Request& request) = 0;
    virtual void log_failure(const Request& request, std::string_view why) = 0;
    /// Whether a page of the client's memory was found missing.
    virtual bool memory_damaged() = 0;
  };

  IoForwarder(Owner& owner, Worker& worker, const DiskAttachment& attachment, Queue queue,
              std::uint32_t queue_depth);

  [[nodiscard]] Worker& worker() const { return worker_; }
  [[nodiscard]] Queue& queue() { return queue_; }
  void set_policy(const IoPolicy& policy);
  /// From now on all data goes through `buffer`. Call it at most once.
  void copy_through(std::unique_ptr<BounceBuffer> buffer) { bounce_ = std::move(buffer); }
  [[nodiscard]] bool copies() const { return bounce_ != nullptr; }
  /// Whether submitting may complete requests at once, so that it pays to poll straight after.
  [[nodiscard]] bool completes_at_submit() const { return completes_at_submit_; }
  [[nodiscard]] bool paused() const { return policy_.paused; }
  [[nodiscard]] bool wants_claim() const { return wants_claim_; }
  [[nodiscard]] bool saw_flush() const { return saw_flush_; }
  [[nodiscard]] bool busy() const { return parts_in_queue_ != 0; }
  /// Whether a request waits for room in the queue or for the claim. Forward no other meanwhile.
  [[nodiscard]] bool blocked() const { return current_ != nullptr; }

  /// Checks the request, and queues as much of it as it can. Call queue().submit() afterwards.
  void forward(Request& request, const block::ScatterList& data);
  /// Continues with the blocked request. Returns whether it made progress.
  bool resume();
  /// Logs the failure, and completes the request once none of its parts is in the queue.
  void reject(Request& request, Errc cause, std::string_view why);

  /// Completes a batch of requests, and returns whether any part had ended. `owner` is the
  /// constructor's, passed as its final class so that complete() is a direct call.
  template <typename FinalOwner>
  [[gnu::always_inline]] bool poll(FinalOwner& owner) {
    // Polling a queue can cost a system call.
    if (!std::exchange(armed_, false) && parts_in_queue_ == 0) return false;
    std::array<IoCompletion, kBatch> completions;
    const std::size_t count = queue_.poll(completions);
    if (count == 0) return false;
    parts_in_queue_ -= count;
    worker_.thread->loop().count_requests(count);
    for (const IoCompletion& completion : std::span(completions).first(count)) {
      std::uint64_t tag = completion.tag;
      if ((tag & kCopiedTag) != 0) tag = bounce_->end(tag >> 1, completion.status == Errc::kOk);
      Request& request = *reinterpret_cast<Request*>(tag);
      if (completion.status != Errc::kOk) record_failure(request, completion.status);
      if (--request.parts == 0) owner.complete(request);
    }
    return true;
  }

  bool arm() {
    armed_ = true;
    return queue_.arm();
  }

  static constexpr std::size_t kBatch = 64;

 private:
  // A part's tag is its Request's address, which is even, or its bounce buffer handle and this bit.
  static constexpr std::uint64_t kCopiedTag = 1;

  void advance();
  Errc start_part();
  Errc start_transfer(std::uint64_t tag);
  Errc start_copied_transfer(std::uint64_t tag);
  Errc enqueue(std::span<const Segment> segments, std::uint64_t size_bytes,
               const block::ScatterList& rest, std::uint64_t tag);
  void record_failure(Request& request, Errc cause);

  Owner& owner_;
  Worker& worker_;
  const DiskAttachment& attachment_;
  const DiskInfo info_;
  std::unique_ptr<BounceBuffer> bounce_;  // Outlives the queue, whose requests borrow it.
  Queue queue_;
  const std::uint32_t queue_depth_;
  const bool completes_at_submit_;
  IoPolicy policy_;
  std::size_t parts_in_queue_ = 0;
  bool armed_ = true;
  bool wants_claim_ = false;
  bool saw_flush_ = false;
  // The request that is being queued, and the offset and data of its next part.
  Request* current_ = nullptr;
  std::uint64_t offset_bytes_ = 0;
  block::ScatterList data_;
  std::vector<Segment> segments_;
};

}  // namespace farblock::bridge
