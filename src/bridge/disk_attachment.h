// The volume behind one client: its session, the writer's claim, and the client's memory.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "bridge/bounce_buffer.h"
#include "bridge/disk_status_tracker.h"
#include "initiator/session.h"
#include "os/fd.h"

namespace farblock::bridge {

/// What one disk keeps from client to client.
struct DiskPlan {
  std::string socket;
  std::string first_address;  ///< As it was at first: the serial number comes of it.
  DiskOptions options;  ///< Its log names the socket. `force` is cleared once it has been used.
  Duration stop_timeout{};
  std::unique_ptr<DiskRecord> record;
  std::string serial;  ///< As it was set; empty for the default.
};

/// Ends a session, so that whatever waits for it fails, unless it is destroyed in time.
class Watchdog {
 public:
  Watchdog(std::shared_ptr<initiator::Session> session, const DiskPlan& plan);
  Watchdog(const Watchdog&) = delete;
  ~Watchdog();

 private:
  Result<os::EventFd> done_;
  std::jthread thread_;
};

/// Thread: the disk's; every call may block. Workers may use buffer() for a slot that is in use.
class Backing {
 public:
  /// Waits for a target that is not up, as long as `wanted` says so.
  /// Errors: kCancelled if it did not; the target's refusal.
  static Result<std::unique_ptr<Backing>> open(DiskPlan& plan, std::size_t memory_slots,
                                               const std::function<bool()>& wanted);

  [[nodiscard]] const DiskPlan& plan() const { return plan_; }
  /// Read-only if the volume or the disk is.
  [[nodiscard]] DiskInfo info() const;
  /// What the guest reads as the disk's serial number.
  [[nodiscard]] std::string serial() const;
  /// Signalled when the claim has its answer and when the volume has grown.
  [[nodiscard]] const os::EventFd& news() const { return plan_.record->news(); }
  /// Why a request has failed with `status`; empty if the session has logged that itself.
  [[nodiscard]] std::string explain(Errc status) const;
  Result<Queue> open_queue(std::uint32_t depth) { return disk_.open_queue(depth); }

  /// `memory` is a shared mapping of `fd`, and must outlive its removal or the backing.
  Result<> add_memory(std::uint32_t slot, std::span<std::byte> memory, int fd,
                      std::uint64_t fd_offset_bytes);
  Result<> remove_memory(std::uint32_t slot);
  /// Whether some memory could not be registered safely. Once that is so, it stays so: buffer() may
  /// be empty, and each queue needs a BounceBuffer before it meets that memory.
  [[nodiscard]] bool copies() const { return memory_use_ == MemoryUse::kCopied; }
  Result<std::unique_ptr<BounceBuffer>> make_bounce_buffer();
  [[nodiscard]] const Buffer& buffer(std::uint32_t slot) const { return buffers_[slot]; }

  [[nodiscard]] std::uint64_t identity() const { return session_->status().last_path.identity; }
  /// Ends the session, because this client has been served another volume before.
  void disown();

  /// With no request under way. `resume` is used until release(). Unless the guest has migrated, it
  /// waits for the target's first answer, but not for long.
  void begin_claim(initiator::ResumeState& resume, initiator::AttachOptions options);
  /// With no request under way. Gives up a claim that was kept for a pause.
  void begin_reading(initiator::AttachOptions options) {
    session_->begin_reading(std::move(options));
  }
  /// See initiator::AttachOptions::read_since.
  [[nodiscard]] std::optional<block::WriteMark> reading_since() const {
    return session_->status().reading_since;
  }
  /// Nothing while the claim is open. A first claim that is refused is asked for again for a
  /// moment, in case the holder is leaving.
  std::optional<Result<>> claim_outcome();
  /// The longest wait before the next claim_outcome(), unless news() comes first.
  [[nodiscard]] Duration look_again_after() const;
  /// With no request under way. If the claim was asked for: flushes, and gives it up or pauses.
  Result<> release(initiator::AttachOptions options);
  /// Whether the last release() has left writes in doubt. A claim must then precede any flush.
  [[nodiscard]] bool owes_flush() const { return owes_flush_; }

  /// For a wait that must end within the stop timeout.
  [[nodiscard]] Watchdog watchdog() const { return {session_, plan_}; }
  [[nodiscard]] bool ended() const { return session_->ended(); }
  /// Whether a watchdog has ended the session.
  [[nodiscard]] bool abandoned() const;
  /// Replaces an abandoned session. Its queues must be gone.
  Result<> renew();

 private:
  struct ClientMemory {
    std::span<std::byte> bytes;
    os::Fd fd;
    std::uint64_t fd_offset_bytes;
  };

  struct OpenClaim {
    initiator::ResumeState* resume = nullptr;
    initiator::AttachOptions options;
    bool first = false;
    TimePoint since;
    TimePoint asked;
    std::optional<TimePoint> ask_again;
  };

  Backing(DiskPlan& plan, std::shared_ptr<initiator::Session> session, std::size_t memory_slots);
  Result<Buffer> register_with(initiator::Session& session, const ClientMemory& memory);
  void note_memory_use(MemoryUse use, std::string_view why = {});

  DiskPlan& plan_;
  const bool fixed_memory_;
  MemoryUse memory_use_ = MemoryUse::kNone;
  std::shared_ptr<initiator::Session> session_;
  Disk disk_;
  bool claim_asked_ = false;
  bool owes_flush_ = false;
  OpenClaim claim_;
  std::map<std::uint32_t, ClientMemory> memory_;
  std::vector<Buffer> buffers_;
};

}  // namespace farblock::bridge
