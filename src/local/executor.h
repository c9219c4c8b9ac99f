// Executes a local queue's requests, for one attach of its session, on the client's own memory.
#pragma once

#include "export/io_executor.h"
#include "initiator/recovery/request_table.h"
#include "local/worker.h"

namespace farblock::local {

struct ExecutedRequest;

/// A request as its queue keeps it, until it has completed.
struct QueuedRequest : initiator::RequestSlot {
  block::Op op{};
  IoOptions options;
  bool borrowed = false;      ///< The volume may be using the client's memory.
  bool failed_flush = false;  ///< The FlushTracker must be told when the client has seen it.
  std::uint64_t offset_bytes = 0;
  std::uint64_t size_bytes = 0;
  std::span<const iovec> segments;
  iovec only_segment{};                 ///< Storage for `segments`, if there is just one.
  ExecutedRequest* executed = nullptr;  ///< Valid while it is sent.
};

/// One attempt at a QueuedRequest.
struct ExecutedRequest : exports::IoRequest {
  QueuedRequest* queued = nullptr;  ///< Null once the queue has its answer, or has taken it back.
};

/// It uses its queue only while it is open or has one of the queue's requests.
/// Thread: its worker's.
class alignas(kFalseSharingBytes) Executor final
    : public exports::IoExecutor<Executor, ExecutedRequest> {
 public:
  Executor(Worker& worker, exports::IoContext& context, const exports::QueueGrant& grant,
           IoQueue& queue);

  [[nodiscard]] std::uint64_t session() const { return session_; }
  /// It must be open. Call Worker::submit() afterwards. IoQueue::on_response() follows, unless the
  /// executor closes first.
  void start(QueuedRequest& queued);

 private:
  friend IoExecutor;

  // The transport's functions, as IoExecutor describes them.
  static bool send_data(ExecutedRequest& request);
  bool fetch_data(ExecutedRequest& request);
  bool send_response(ExecutedRequest& request);
  static bool can_tear_sector(const ExecutedRequest& request);
  static bool borrow(ExecutedRequest& request);
  static Errc give_back(ExecutedRequest& request);
  void release(ExecutedRequest& request);
  static void submit() {}
  static void wake() {}
  static bool has_sent_all() { return true; }
  void say_waiting(Duration waited);
  void abort();
  void activate() { worker_.activate(*this); }
  void retire() { worker_.retire(*this); }

  Worker& worker_;
  IoQueue& queue_;
  const std::uint64_t session_;
};

}  // namespace farblock::local
