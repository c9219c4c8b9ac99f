// A pool's connection: it posts the calls of other threads, and tells them how they ended.
#pragma once

#include <deque>

#include "fabric/core/connection_state.h"
#include "fabric/library/pool_inbox.h"

namespace farblock::fabric::detail {

/// The call behind SharedEndpoint::send_active_copy(). It destroys itself when it has ended.
struct CopiedSend {
  /// `bytes` holds the header, and then the payload.
  CopiedSend(PoolConnection& to, std::unique_ptr<std::byte[]> copied, std::size_t header_bytes,
             std::size_t payload_bytes);

  std::shared_ptr<PoolConnection> connection;  ///< Until the pool thread has taken the call.
  const std::unique_ptr<std::byte[]> bytes;
  const std::size_t cost_bytes;
  Pending call;
};

/// The state behind a SharedEndpoint. Until it has closed, the endpoint that owns it or its inbox
/// keeps it. Thread: any, unless a call says otherwise.
class PoolConnection final : public Handler, public std::enable_shared_from_this<PoolConnection> {
 public:
  using Begin = std::function<Result<Endpoint*>(Handler&, const EndpointOptions&)>;

  /// Runs begin() on the pool thread, and waits until the endpoint is connected. The result owns
  /// the connection.
  static Result<SharedEndpoint> open(std::shared_ptr<PoolThread> thread,
                                     const std::shared_ptr<PoolHandler>& handler,
                                     const EndpointOptions& options, const Begin& how);
  explicit PoolConnection(std::shared_ptr<PoolThread> thread) : pool_thread_(std::move(thread)) {}

  /// Pool thread: makes the endpoint by `how`. `handler` may be null.
  Result<> begin(const std::shared_ptr<PoolHandler>& handler, EndpointOptions options,
                 const Begin& how);
  [[nodiscard]] SharedEndpoint share();

  [[nodiscard]] PoolThread& thread() const { return *pool_thread_; }
  [[nodiscard]] bool inherited() const { return pool_thread_->inherited(); }
  /// Pool thread: posts `call`, now or when there is a slot.
  void start(Pending& call);
  /// Pool thread: posts the calls for which there are slots now.
  void retry() { drain(operations_); }
  void cancel(Pending& receive);
  void end(bool graceful);
  /// Waits until it has closed and, except on a pool thread, until its handler is gone.
  void wait_for_end();
  [[nodiscard]] std::optional<Error> error();

  Errc send_copy(Bytes header, std::span<const Slice> payload);
  [[nodiscard]] bool has_too_many_copies() const {
    return unsent_bytes_.load(std::memory_order_relaxed) > kMaxUnsentCopyBytes;
  }

  // For the pool thread only.

  /// Null once it has closed.
  [[nodiscard]] Connection* core() const;
  /// It must have been given a handler.
  [[nodiscard]] PoolInbox& inbox() const { return *inbox_; }
  void on_copy_ended(std::unique_ptr<CopiedSend> copy);
  void on_handler_gone();

  PeerInfo peer;  ///< Set before open() returns, and before a handler is called.
  /// Optional. The pool thread calls it when it has let go of the handler.
  std::function<void()> after_handler;

 private:
  /// Calls that wait for a slot, oldest first.
  using Backlog = os::IntrusiveFifo<Pending, &Pending::next_>;

  /// A message that had found no receive when the peer closed.
  struct UnreceivedMessage {
    bool tagged;
    std::uint64_t tag;
    std::vector<std::byte> payload;
  };

  /// The failure of a silent operation, whose call had already returned. Its thread is not known,
  /// so the failure is reported once to every thread.
  struct SilentFailure {
    [[nodiscard]] Errc unreported_to(const void* thread) const {
      return std::ranges::count(reported_to, thread) != 0 ? Errc::kOk : status;
    }
    void mark_reported(const void* thread) {
      if (unreported_to(thread) != Errc::kOk) reported_to.push_back(thread);
    }

    Errc status = Errc::kOk;
    std::vector<const void*> reported_to;
  };

  void on_connected(Endpoint& endpoint) override;
  void on_completion(Endpoint& endpoint, const Completion& completion) override;
  void on_message(Endpoint& endpoint, Message& message) override;
  void on_immediate(Endpoint& endpoint, std::uint32_t immediate, std::size_t size_bytes) override;
  void on_error(Endpoint& endpoint, const Error& error) override;
  void on_closed(Endpoint& endpoint) override;
  [[nodiscard]] Errc post(Pending& call, Post how);
  void drain(Backlog& backlog);
  void note_silent_failure(Operation operation, Errc status);
  Errc report_silent_failure(const Pending& call);
  void end_after_close(Pending& call);

  std::shared_ptr<PoolThread> pool_thread_;
  Endpoint* endpoint_ = nullptr;  // Pool thread only, like the backlogs. Null once closed.
  Backlog operations_;
  Backlog receives_;
  os::IntrusiveList<PoolConnection>::Entry backlogged_{this};
  std::deque<UnreceivedMessage> unreceived_;
  bool ended_by_us_ = false;
  bool closes_after_backlog_ = false;
  SilentFailure any_failure_;   // Reported by a flush.
  SilentFailure read_failure_;  // Reported by a flush or a read.
  std::uint64_t refusals_ = 0;  // Silent calls that the endpoint refused.

  std::unique_ptr<PoolInbox> inbox_;  // Null with no handler.
  std::atomic<std::size_t> unsent_bytes_{0};
  std::atomic<bool> ended_{false};  // No new copy could be sent.

  std::mutex mutex_;
  std::condition_variable changed_;
  bool connected_ = false;
  bool closed_ = false;
  bool has_handler_ = false;
  std::optional<Error> error_;
};

}  // namespace farblock::fabric::detail
