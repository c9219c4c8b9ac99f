// A Queue on a target: one connection that carries requests and responses.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>

#include "farblock/fabric.h"
#include "initiator/native/inline_write_policy.h"
#include "initiator/native/region_bindings.h"
#include "initiator/recovery/request_table.h"
#include "initiator/recovery/session_state.h"
#include "os/working_folder.h"

namespace farblock::initiator::native {

struct QueueContext {
  std::shared_ptr<const void> owner;  ///< Keeps the others alive.
  const DiskOptions& options;
  SessionState& state;
  FlushTracker& flush_tracker;
  const os::WorkingFolder* folder = nullptr;  ///< Where a relative address was given.
};

/// Connects to the session's active path, and replays its requests when that changes. It takes the
/// time from SessionState and does all I/O through its fabric worker, so it can be simulated. Only
/// open() and the destructor block.
class IoQueue final : public QueueBackend, private fabric::Handler, private QueueObserver {
 public:
  /// Also connects, if the session is attached.
  /// Errors: kNoResources at the disk's limit of queues, or the process's limit of descriptors.
  static Result<std::unique_ptr<IoQueue>> open(QueueContext context, const fabric::Domain& domain,
                                               std::uint32_t depth);
  IoQueue(QueueContext context, std::unique_ptr<fabric::Worker> worker, std::uint32_t depth);
  ~IoQueue() override;

  Errc start(const IoRequest& request) override;
  void submit() override;
  std::size_t poll(std::span<IoCompletion> out) override;
  [[nodiscard]] int fd() const override { return worker_->fd(); }
  bool arm() override;
  [[nodiscard]] fabric::Counters counters() const override;
  std::size_t fail_inherited(std::span<IoCompletion> out) override {
    return requests_.fail_inherited(out);
  }

 private:
  enum class Phase : std::uint8_t { kClosed, kConnecting, kUp, kClosing };

  struct Slot : RequestSlot {
    bool failed_flush = false;    // The FlushTracker must be told when the application has seen it.
    protocol::Request request{};  // Its id is the slot's index, below a count of the slot's uses.
    protocol::Segment only_segment{};
  };

  std::span<protocol::Segment> segments_of(Slot& slot);
  bool send(Slot& slot);
  bool send_waiting();
  void on_message(fabric::Endpoint& endpoint, fabric::Message& message) override;
  void advance();
  [[nodiscard]] std::size_t completions_to_hand_over(std::size_t room) const;
  void report_failed_flushes() {
    if (failed_flushes_ != 0)
      context_.flush_tracker.note_reported(std::exchange(failed_flushes_, 0));
  }

  void sync_session_state();
  void check_deadlines(TimePoint now);
  void fail_expired();
  Errc check_replay(Slot& slot);

  void connect();
  void fail_connection(const Error& cause);
  void fail_session(Error cause);
  void disconnect();
  void sleep_until(TimePoint deadline);
  void on_connected(fabric::Endpoint& endpoint) override;
  void on_error(fabric::Endpoint& endpoint, const Error& error) override;
  void on_closed(fabric::Endpoint& endpoint) override;

  void wake() override;
  [[nodiscard]] bool sleeps_through(TimePoint tick) const override;
  void poll_for_deregistration() override;
  std::unique_lock<std::mutex> lock_worker() const {
    return shares_worker_ ? std::unique_lock(worker_mutex_) : std::unique_lock<std::mutex>();
  }

  const QueueContext context_;
  RequestTable<Slot> requests_;
  // kMaxSegments for each slot. A request of one segment does not touch these pages.
  std::unique_ptr<protocol::Segment[]> segment_lists_;
  RegionBindings regions_;
  // Returned by the last poll(). Its caller has passed them on before it polls or arms again.
  std::uint32_t failed_flushes_ = 0;

  std::uint64_t change_count_ = 0;
  std::uint64_t path_version_ = 0;
  ActivePath path_;
  ActivePath endpoint_path_;  // The path that endpoint_ was made for.
  Phase phase_ = Phase::kClosed;
  fabric::Endpoint* endpoint_ = nullptr;
  bool opening_ = false;
  bool is_stream_ = false;
  std::optional<Error> open_failure_;
  InlineWritePolicy inline_writes_;
  Duration stall_timeout_;  // How long a sent request without a deadline may go unanswered.
  TimePoint up_since_;      // The first tick that saw the connection up; zero until then.
  std::atomic<bool> slept_with_requests_{false};
  std::atomic<bool> slept_connecting_{false};

  // UCX deregisters memory only when every worker is polled, so other threads poll an idle queue's.
  const bool shares_worker_;
  mutable std::mutex worker_mutex_;
  std::unique_ptr<fabric::Worker> worker_;  // Destroyed first: its operations point into the above.
};

}  // namespace farblock::initiator::native
