#include "initiator/recovery/flush_tracker.h"

namespace farblock::initiator {
namespace {

// The words of a ResumeState.
enum Word : std::size_t { kFormat, kIdentity, kGeneration, kBoot, kFailedSyncs, kFlags, kRecord };

constexpr std::uint64_t kFormatV1 = 0x0153'4552'4b4c'4246;  // "FBLKRES", 1
constexpr std::uint64_t kUnflushed = 1;
constexpr std::uint64_t kLost = 2;

std::atomic_ref<std::uint64_t> word(ResumeState& state, Word index) {
  return std::atomic_ref(state.words[index]);
}

// Even a store of the same value would take the cache line from the other queues' cores.
template <typename Atomic, typename Value>
void store_if_changed(Atomic&& place, Value value) {
  if (place.load(std::memory_order_relaxed) != value) place.store(value);
}

}  // namespace

bool ResumeState::has_claim() const { return words[kGeneration] != 0; }

void ResumeState::forget_claim() { words[kGeneration] = 0; }

void FlushTracker::mirror_to(ResumeState* resume) {
  const std::lock_guard lock(mutex_);
  mirror_ = resume;
  if (resume != nullptr && word(*resume, kFormat) == kFormatV1 && word(*resume, kIdentity) != 0) {
    identity_ = word(*resume, kIdentity).load();
    generation_ = word(*resume, kGeneration).load();
    const std::uint64_t flags = word(*resume, kFlags);
    if ((flags & kLost) != 0) rule_.note_loss();
    if ((flags & kUnflushed) != 0) {
      // The next attach compares this epoch with the target's.
      rule_.note_write();
      boot_ = word(*resume, kBoot);
      record_ = word(*resume, kRecord);
      failed_syncs_ = word(*resume, kFailedSyncs).load();
    }
  }
  save();
}

void FlushTracker::save() const {
  if (mirror_ == nullptr) return;
  // The process may die between any two stores. A loss is stored before the epoch that hides it.
  store_if_changed(word(*mirror_, kFlags),
                   (rule_.unflushed() ? kUnflushed : 0) | (loss_unreported() ? kLost : 0));
  store_if_changed(word(*mirror_, kBoot), boot_);
  store_if_changed(word(*mirror_, kRecord), record_);
  store_if_changed(word(*mirror_, kFailedSyncs), failed_syncs_.load());
  store_if_changed(word(*mirror_, kIdentity), identity_.load());
  store_if_changed(word(*mirror_, kGeneration), generation_.load());
  store_if_changed(word(*mirror_, kFormat), kFormatV1);
}

bool FlushTracker::needs_flush() const {
  const std::lock_guard lock(mutex_);
  return rule_.unflushed() || rule_.lost();
}

block::WriterNote FlushTracker::writer_note() const {
  using block::WriterNote;
  const std::lock_guard lock(mutex_);
  return {.boot = boot_,
          .failed_syncs = failed_syncs_.load(),
          .flags = (rule_.unflushed() ? WriterNote::kUnflushed : 0) |
                   (loss_unreported() ? WriterNote::kLost : 0)};
}

CacheEpoch FlushTracker::note_attach(std::uint64_t identity, const AttachOutcome& attached) {
  const std::lock_guard lock(mutex_);
  identity_ = identity;
  if (attached.generation != 0) generation_ = attached.generation;
  const bool record_was_lost = record_ != 0 && attached.record != 0 && attached.record != record_;
  if (attached.record != 0) record_ = attached.record;
  if (attached.boot != boot_ || attached.failed_syncs != failed_syncs_ || record_was_lost) {
    rule_.note_cache_lost();
    boot_ = attached.boot;
    failed_syncs_ = attached.failed_syncs;
    ++epoch_;
    store_if_changed(dirty_epoch_, CacheEpoch{});
  }
  if ((attached.inherited & block::WriterNote::kUnflushed) != 0) rule_.note_write();
  if ((attached.inherited & block::WriterNote::kLost) != 0) rule_.note_loss();
  save();
  return CacheEpoch{epoch_};
}

void FlushTracker::note_release() {
  const std::lock_guard lock(mutex_);
  generation_ = 0;
  mirror_ = nullptr;
}

void FlushTracker::note_loss() {
  const std::lock_guard lock(mutex_);
  rule_.note_loss();
  save();
}

void FlushTracker::note_failed_syncs(CacheEpoch epoch, std::uint64_t failed_syncs) {
  if (epoch != CacheEpoch{epoch_} || failed_syncs <= failed_syncs_) return;
  failed_syncs_ = failed_syncs;
  rule_.note_cache_lost();
}

void FlushTracker::note_first_write(CacheEpoch epoch, std::uint64_t failed_syncs) {
  const std::lock_guard lock(mutex_);
  note_failed_syncs(epoch, failed_syncs);
  rule_.note_write();
  // A queue that was not polled for a while can still hold answers from before a host's restart,
  // and the report of a failed sync can overtake the answer to a write which that sync lost.
  if (epoch != CacheEpoch{epoch_} || failed_syncs < failed_syncs_) rule_.note_loss();
  save();
  if (epoch == CacheEpoch{epoch_}) store_if_changed(dirty_epoch_, epoch);
}

FlushId FlushTracker::begin_flush() {
  const std::lock_guard lock(mutex_);
  store_if_changed(dirty_epoch_, CacheEpoch{});
  return FlushId{rule_.begin_flush()};
}

Errc FlushTracker::end_flush(FlushId flush_id, Errc status, CacheEpoch epoch,
                             std::uint64_t failed_syncs) {
  const std::lock_guard lock(mutex_);
  note_failed_syncs(epoch, failed_syncs);
  const bool lost = rule_.end_flush(static_cast<std::uint64_t>(flush_id), status == Errc::kOk);
  if (status == Errc::kOk && lost) status = Errc::kDataLost;
  if (status != Errc::kOk) ++unreported_failures_;
  save();
  return status;
}

void FlushTracker::note_reported(std::uint32_t count) {
  const std::lock_guard lock(mutex_);
  unreported_failures_ -= count;
  save();
}

}  // namespace farblock::initiator
