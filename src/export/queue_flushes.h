// Applies the flush rule to the requests of one queue of a stateless client.
#pragma once

#include <memory>
#include <utility>

#include "export/flush_ledger.h"
#include "export/io_executor.h"

namespace farblock::exports {

/// Does nothing on a volume that has no cache to lose. Thread: its context's.
class QueueFlushes {
 public:
  QueueFlushes(IoContext& context, const QueueGrant& grant)
      : ledger_(grant.flushes.get()), context_(context), grant_(grant) {}

  /// For a request other than a read or a flush, before its response. It may fail the request, and
  /// may be called again.
  void end_write(IoRequest& request) {
    if (ledger_ == nullptr || request.result != Errc::kOk || request.force_unit_access) return;
    if (!ledger_->note_write(request.failed_syncs)) request.result = Errc::kIo;
  }

  /// For a flush that is admitted, before it is executed. Returns a number for end_flush().
  [[gnu::noinline]] std::uint64_t begin_flush(const IoRequest& request) {
    if (ledger_ == nullptr || request.result != Errc::kOk) return 0;
    // A client sends a queue's next flush only when it has the answer to the last.
    if (reported_ != 0) {
      ledger_->confirm(std::exchange(reported_, 0));
      context_.on_sync_failed(grant_.volume->id);  // The control thread saves the ledger.
    }
    return ledger_->begin_flush();
  }

  /// Call it once, when the response is about to be sent. It may fail the request.
  [[gnu::noinline]] void end_flush(IoRequest& request, std::uint64_t number) {
    if (number == 0) return;
    const std::uint64_t loss =
        ledger_->end_flush(number, request.result, request.failed_syncs, grant_.session);
    if (loss == 0) return;
    reported_ = loss;
    if (request.result != Errc::kOk) return;
    request.result = Errc::kDataLost;
    request.cause_logged = true;
    log(context_.log, LogLevel::kWarning,
        "failed a flush by {} on volume {}: a failed sync or a restart of this machine may have "
        "lost writes that it had not flushed",
        grant_.initiator, grant_.volume->name);
  }

 private:
  FlushLedger* const ledger_;
  IoContext& context_;
  const QueueGrant grant_;
  std::uint64_t reported_ = 0;  // A loss that this queue has reported since its last flush began.
};

}  // namespace farblock::exports
