// Decides whether a flush may succeed, across reconnects and restarts of this process.
#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>

#include "block/flush_rule.h"
#include "block/write_history.h"
#include "initiator/session.h"
#include "os/bytes.h"

namespace farblock::initiator {

/// Counts from 1, and rises whenever an attach finds that the target's cache may have been lost.
enum class CacheEpoch : std::uint64_t {};

/// Numbers flushes in the order in which they began.
enum class FlushId : std::uint64_t {};

/// What an attach has found out about the claim and the volume's cache.
struct AttachOutcome {
  std::uint64_t generation = 0;  ///< Of the claim; 0 if it has none.
  std::uint64_t boot = 0;        ///< Changes when the host that caches the writes restarts.
  std::uint64_t failed_syncs = 0;
  std::uint64_t record = 0;     ///< Identifies where `failed_syncs` is stored; 0 if nowhere.
  std::uint32_t inherited = 0;  ///< The WriterNote::flags of the writer that this one continues.
};

/// Remembers the volume's identity, the claim's generation, and whether writes are unflushed. If
/// the target may have lost such writes, the next flush fails with kDataLost.
/// Thread: any. On the I/O path, only a flush and the first write after one take the lock.
class FlushTracker {
 public:
  /// Loads `resume`, and from now on keeps it up to date. Null stops the updates.
  void mirror_to(ResumeState* resume);

  /// 0 before the first attach.
  [[nodiscard]] std::uint64_t identity() const { return identity_; }
  /// The last claim's generation; 0 if there is no claim to resume.
  [[nodiscard]] std::uint64_t generation() const { return generation_; }
  /// Whether a flush has writes to make durable, or a loss to report.
  [[nodiscard]] bool needs_flush() const;
  /// The flush state that the target keeps for this guest's continuation on another host.
  [[nodiscard]] block::WriterNote writer_note() const;

  /// An attach without the claim keeps the generation, so that a later claim resumes from it.
  CacheEpoch note_attach(std::uint64_t identity, const AttachOutcome& attached);
  /// Stops the mirroring and forgets the generation, which stays in the resume state.
  void note_release();
  /// Makes the next flush fail.
  void note_loss();

  /// Call it before the application sees a write complete. `epoch` is that of the session which
  /// acknowledged the write, and `failed_syncs` is the target's count when the write began.
  void note_write(CacheEpoch epoch, std::uint64_t failed_syncs) {
    if (dirty_epoch_.load(std::memory_order_acquire) != epoch || failed_syncs != failed_syncs_) {
      note_first_write(epoch, failed_syncs);
    }
  }

  FlushId begin_flush();
  /// `status` is the target's answer. Returns the status for the application.
  Errc end_flush(FlushId flush_id, Errc status, CacheEpoch epoch, std::uint64_t failed_syncs);
  /// The application has seen `count` of the failures that end_flush() returned. Until it has seen
  /// them all, a restarted process inherits the loss.
  void note_reported(std::uint32_t count);

 private:
  void note_first_write(CacheEpoch epoch, std::uint64_t failed_syncs);
  void note_failed_syncs(CacheEpoch epoch, std::uint64_t failed_syncs);
  [[nodiscard]] bool loss_unreported() const { return rule_.lost() || unreported_failures_ != 0; }
  void save() const;

  // Every queue reads the first two for each write, so they are kept apart from the lock.
  // dirty_epoch_ equals epoch_ once a write has followed the last flush.
  alignas(kFalseSharingBytes) std::atomic<CacheEpoch> dirty_epoch_{};
  std::atomic<std::uint64_t> failed_syncs_{0};
  std::atomic<std::uint64_t> identity_{0};
  std::atomic<std::uint64_t> generation_{0};

  // Guards every change, also of the atomics.
  alignas(kFalseSharingBytes) mutable std::mutex mutex_;
  ResumeState* mirror_ = nullptr;
  std::uint64_t boot_ = 0;
  std::uint64_t record_ = 0;
  std::uint64_t epoch_ = 1;
  block::FlushRule rule_;
  std::uint32_t unreported_failures_ = 0;
};

}  // namespace farblock::initiator
