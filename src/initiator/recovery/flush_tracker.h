// What an initiator knows of its volume across sessions: which one it is, the generation of its
// claim, and whether its writes are safe. This is what keeps a flush honest.
#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>

#include "initiator/session.h"
#include "protocol/native/control.h"
#include "protocol/native/history.h"

namespace farblock::initiator {

/// Counts the cache epochs that attaches have found, from 1.
enum class CacheEpoch : std::uint64_t {};

/// Numbers flushes in the order in which they began.
enum class FlushTicket : std::uint64_t {};

/// Thread: any. Only a flush, and the first write after one, take its lock.
class FlushTracker {
 public:
  /// Takes in what `resume` holds, and from now on keeps it up to date. Null stops that.
  void mirror_to(ResumeState* resume);

  /// 0 before the first attach.
  [[nodiscard]] std::uint64_t identity() const;
  /// Of the last claim; 0 if there is none to go on from.
  [[nodiscard]] std::uint64_t generation() const;
  /// Whether a flush has anything to make durable, or to report.
  [[nodiscard]] bool needs_flush() const;

  /// The epoch and the flags, for a continuation on another host.
  [[nodiscard]] protocol::WriterNote note() const;

  /// An attach with no claim keeps the generation, so that a later claim goes on from it.
  CacheEpoch note_attach(std::uint64_t identity, const protocol::Attached& attached,
                         const protocol::Inheritance& inheritance = {});
  /// Stops the mirroring, and forgets the generation, which stays in the resume state.
  void note_release();
  /// Makes the next flush fail.
  void note_loss();

  /// Before the application hears of a write that a session of `epoch` acknowledged, and that began
  /// after `failed_syncs`.
  void note_write(CacheEpoch epoch, std::uint64_t failed_syncs) {
    if (noted_in_.load(std::memory_order_acquire) != epoch || failed_syncs != failed_syncs_) {
      note_first_write(epoch, failed_syncs);
    }
  }

  FlushTicket begin_flush();
  /// For a flush that the target answered with `status`; what the application is to be told.
  Errc end_flush(FlushTicket ticket, Errc status, CacheEpoch epoch, std::uint64_t failed_syncs);
  /// The application has seen `count` of the failures that end_flush() gave. Until it has seen them
  /// all, a successor inherits the loss.
  void note_told(std::uint32_t count);

 private:
  void note_first_write(CacheEpoch epoch, std::uint64_t failed_syncs);
  void note_failed_syncs(CacheEpoch epoch, std::uint64_t failed_syncs);
  [[nodiscard]] bool unflushed() const { return written_after_ >= flushed_by_; }
  void save() const;

  std::atomic<CacheEpoch>
      noted_in_{};  // The present epoch, once a write has followed the last flush.
  std::atomic<std::uint64_t> failed_syncs_{0};
  mutable std::mutex mutex_;
  ResumeState* mirror_ = nullptr;
  std::uint64_t identity_ = 0;
  std::uint64_t generation_ = 0;
  std::uint64_t boot_ = 0;
  std::uint64_t record_ = 0;
  std::uint64_t epoch_ = 1;
  // These four are tickets.
  std::uint64_t begun_ = 1;
  std::uint64_t written_after_ = 0;  // The last write ended after this flush began.
  std::uint64_t flushed_by_ = 1;     // The latest flush that has ended.
  std::uint64_t doomed_up_to_ = 0;   // These began before a loss was reported, and fail too.
  bool lost_ = false;
  std::uint32_t untold_ = 0;
};

}  // namespace farblock::initiator
