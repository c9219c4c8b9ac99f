// A queue to a target: its own connection, and the replay and the deadlines of its requests.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "farblock/fabric.h"
#include "initiator/backend.h"
#include "initiator/recovery/flush_tracker.h"
#include "initiator/recovery/session_state.h"
#include "initiator/recovery/slot_list.h"
#include "protocol/native/io.h"

namespace farblock::initiator {

/// A buffer, as queues name it to the target.
class RemoteMemory : public Memory {
 public:
  std::uint32_t index = 0;   ///< No other live buffer of the session has it.
  std::uint64_t serial = 0;  ///< No other buffer of the session ever has it; not 0.
  fabric::RemoteRegion::Descriptor descriptor{};
};

/// The parts of a session that its queues use.
struct QueueContext {
  std::shared_ptr<const void> owner;  ///< Keeps the others alive.
  const DiskOptions& options;
  SessionState& state;
  FlushTracker& flush_tracker;
};

/// Its time is the state's and its I/O is the worker's. Only open() and the destructor block.
class RemoteQueue final : public QueueBackend, private fabric::Handler, private Watcher {
 public:
  /// Connects too, if the target is there.
  /// Errors: kNoResources at the disk's limit of queues, or the process's of descriptors.
  static Result<std::unique_ptr<RemoteQueue>> open(QueueContext context,
                                                   const fabric::Domain& domain,
                                                   std::uint32_t depth);
  RemoteQueue(QueueContext context, std::unique_ptr<fabric::Worker> worker, std::uint32_t depth);
  ~RemoteQueue() override;

  Errc start(const IoRequest& request) override;
  void submit() override;
  std::size_t poll(std::span<IoCompletion> out) override;
  [[nodiscard]] int fd() const override { return worker_->fd(); }
  bool arm() override;
  [[nodiscard]] fabric::Counters counters() const override;
  std::size_t fail_inherited(std::span<IoCompletion> out) override;

 private:
  enum class State : std::uint8_t { kFree, kWaiting, kSent, kDone };
  enum class Link : std::uint8_t { kNone, kConnecting, kUp, kClosing };

  struct Slot {
    protocol::Request request;  // Its id is the slot's index, under a count of the slot's uses.
    protocol::Segment only_segment;
    RequestBuffers* buffers;
    std::uint64_t tag;
    TimePoint since;  // The first tick that saw it; zero until then.
    FlushTicket ticket;
    State state;
    bool failed_flush;  // The flush_tracker waits to hear that the application has been told.
    Errc status;
  };

  struct alignas(32) Name {                // So that indexing is a shift.
    const RemoteMemory* memory = nullptr;  // Valid while a request uses it.
    std::uint64_t serial = 0;
    bool sent = false;  // On the present connection.
  };

  // Requests.
  std::span<protocol::Segment> segments_of(Slot& slot) {
    const std::size_t count = slot.request.segment_count;
    if (count <= 1) return {&slot.only_segment, count};
    return {&lists_[(&slot - slots_.data()) * protocol::kMaxSegments], count};
  }
  protocol::Segment name(const Segment& segment);
  bool send(Slot& slot);
  bool send_name(std::uint32_t index);
  bool send_waiting();
  void on_message(fabric::Endpoint& endpoint, fabric::Message& message) override;
  void complete(Slot& slot, Errc status);
  void confirm_failed_flushes() {
    if (failed_flushes_given_ != 0)
      context_.flush_tracker.note_told(std::exchange(failed_flushes_given_, 0));
  }
  void advance();
  [[nodiscard]] bool pending() const { return free_.size() + done_.size() < slots_.size(); }

  // The connection; in remote_queue_link.cpp.
  void catch_up();
  void check_deadlines(TimePoint now);
  [[nodiscard]] bool has_request_older_than(Duration age) const;
  [[nodiscard]] bool expired(const Slot& slot) const;
  void fail_hopeless();
  bool lacks_a_page(Slot& slot);
  void connect();
  void fail_link(const Error& cause);
  void lose(Error cause);
  void disconnect();
  void sleep_until(TimePoint deadline);
  void on_connected(fabric::Endpoint& endpoint) override;
  void on_error(fabric::Endpoint& endpoint, const Error& error) override;
  void on_closed(fabric::Endpoint& endpoint) override;
  void wake() override;
  [[nodiscard]] bool sleeps_through(TimePoint tick) const override;
  void help_withdraw() override;
  std::unique_lock<std::mutex> exclude_helpers() const {
    return helped_ ? std::unique_lock(helper_mutex_) : std::unique_lock<std::mutex>();
  }

  const QueueContext context_;
  std::vector<Slot> slots_;
  // kMaxSegments for each slot. Only lists of several touch it, so it costs no memory otherwise.
  std::unique_ptr<protocol::Segment[]> lists_;
  SlotList<Slot*> free_;
  std::vector<Slot*> waiting_;
  SlotList<Slot*> done_;
  std::vector<Name> names_;
  // By the last poll(). Its caller has passed them on by the time that it polls or arms again.
  std::uint32_t failed_flushes_given_ = 0;

  std::uint64_t news_ = 0;
  std::uint64_t route_version_ = 0;
  Route route_;
  Route link_route_;  // The one that the endpoint was made for.
  Link link_ = Link::kNone;
  fabric::Endpoint* endpoint_ = nullptr;
  bool opening_ = false;
  std::optional<Error> open_failure_;
  std::size_t inline_write_bytes_ = 0;
  Duration patience_;   // With a sent request that has no deadline, before the link is given up.
  TimePoint up_since_;  // The first tick that saw the present connection up; zero until then.
  std::atomic<TimePoint> time_{};
  std::atomic<bool> slept_with_requests_{false};

  // On `ucx` a buffer is withdrawn only if every queue is polled, and an idle one may never be.
  const bool helped_;
  mutable std::mutex helper_mutex_;
  std::unique_ptr<fabric::Worker> worker_;  // Goes first: its operations point into the above.
};

}  // namespace farblock::initiator
