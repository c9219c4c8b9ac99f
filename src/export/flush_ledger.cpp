#include "export/flush_ledger.h"

#include "block/write_history.h"

namespace farblock::exports {

FlushLedger::FlushLedger(std::uint32_t flags, std::uint64_t failed_syncs)
    : failed_syncs_(failed_syncs) {
  if ((flags & block::WriterNote::kUnflushed) != 0) rule_.note_write();
  if ((flags & block::WriterNote::kLost) != 0) rule_.note_loss();
}

void FlushLedger::note_failed_syncs(std::uint64_t failed_syncs) {
  if (failed_syncs <= failed_syncs_) return;
  failed_syncs_ = failed_syncs;
  dirty_at_ = kClean;
  rule_.note_cache_lost();
}

bool FlushLedger::note_first_write(std::uint64_t failed_syncs) {
  const std::lock_guard lock(mutex_);
  if (failed_syncs < failed_syncs_) return false;
  note_failed_syncs(failed_syncs);
  rule_.note_write();
  dirty_at_ = failed_syncs;
  return true;
}

std::uint64_t FlushLedger::begin_flush() {
  const std::lock_guard lock(mutex_);
  if (dirty_at_.load(std::memory_order_relaxed) != kClean) dirty_at_ = kClean;
  return rule_.begin_flush();
}

std::uint64_t FlushLedger::end_flush(std::uint64_t flush, Errc result, std::uint64_t failed_syncs,
                                     std::uint64_t session) {
  const std::lock_guard lock(mutex_);
  note_failed_syncs(failed_syncs);
  if (reported_in_ != 0 && reported_in_ != session) rule_.note_loss();
  if (rule_.lost()) ++losses_;
  if (!rule_.end_flush(flush, result == Errc::kOk)) return 0;
  reported_in_ = session;
  return losses_;
}

void FlushLedger::end_own_flush(std::uint64_t flush, Errc result, std::uint64_t failed_syncs) {
  const std::lock_guard lock(mutex_);
  note_failed_syncs(failed_syncs);
  if (result == Errc::kOk) rule_.note_flushed(flush);
}

void FlushLedger::confirm(std::uint64_t loss) {
  const std::lock_guard lock(mutex_);
  if (loss == losses_) reported_in_ = 0;
}

void FlushLedger::confirm_session(std::uint64_t session) {
  const std::lock_guard lock(mutex_);
  if (session == reported_in_) reported_in_ = 0;
}

std::uint32_t FlushLedger::flags(std::uint64_t failed_syncs) {
  const std::lock_guard lock(mutex_);
  note_failed_syncs(failed_syncs);
  return (rule_.unflushed() ? block::WriterNote::kUnflushed : 0) |
         (rule_.lost() || reported_in_ != 0 ? block::WriterNote::kLost : 0);
}

}  // namespace farblock::exports
