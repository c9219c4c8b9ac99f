// The flush rule, as the target keeps it for one stateless client on one volume.
#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>

#include "block/flush_rule.h"
#include "farblock/result.h"
#include "os/bytes.h"

namespace farblock::exports {

/// A failed flush's answer can be lost with its connection, and the client then sends that flush
/// again in another session. So until the client is known to have seen the failure, a flush of any
/// other session fails too. Each `failed_syncs` is a value of ExportedVolume::failed_syncs().
/// Thread: any. On the I/O path, only a flush and the first write after one take the lock.
class FlushLedger {
 public:
  /// `flags` are those of a block::WriterNote.
  FlushLedger(std::uint32_t flags, std::uint64_t failed_syncs);

  /// Call it before the client sees a write complete, with the count from when the write began.
  /// After false the write must fail: a sync has failed since, and the saved state may not show
  /// that this client has lost anything by it.
  bool note_write(std::uint64_t failed_syncs) {
    return dirty_at_.load(std::memory_order_acquire) == failed_syncs ||
           note_first_write(failed_syncs);
  }

  std::uint64_t begin_flush();
  /// Returns 0 unless the flush has to fail. Otherwise it returns a number for confirm().
  std::uint64_t end_flush(std::uint64_t flush, Errc result, std::uint64_t failed_syncs,
                          std::uint64_t session);
  /// For a flush that the target has made by itself. A loss stays to be reported.
  void end_own_flush(std::uint64_t flush, Errc result, std::uint64_t failed_syncs);
  /// The client has seen that failure.
  void confirm(std::uint64_t loss);
  /// The client has ended the session in order, so it sends none of its flushes again.
  void confirm_session(std::uint64_t session);

  /// Those of a block::WriterNote, as of that count.
  std::uint32_t flags(std::uint64_t failed_syncs);

 private:
  static constexpr std::uint64_t kClean = UINT64_MAX;

  bool note_first_write(std::uint64_t failed_syncs);
  void note_failed_syncs(std::uint64_t failed_syncs);

  // Equals `failed_syncs_` once a write has followed the last flush. Every write reads it, so it is
  // kept apart from the lock.
  alignas(kFalseSharingBytes) std::atomic<std::uint64_t> dirty_at_{kClean};

  alignas(kFalseSharingBytes) std::mutex mutex_;
  block::FlushRule rule_;
  std::uint64_t failed_syncs_;
  std::uint64_t losses_ = 0;
  std::uint64_t reported_in_ = 0;  // The session of a failure that is not confirmed, or 0.
};

}  // namespace farblock::exports
