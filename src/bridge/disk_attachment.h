// One client's session with the volume, and the registration of that client's memory.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "bridge/bounce_buffer.h"
#include "bridge/disk_status_tracker.h"

namespace farblock::bridge {

/// What one disk keeps from client to client.
struct DiskConfig {
  std::string socket;
  std::string first_address;  ///< Never changes, since the default serial number comes from it.
  DiskOptions options;  ///< Its log names the socket. `force` is cleared once it has been used.
  Duration stop_timeout{};
  std::unique_ptr<DiskStatusTracker> tracker;
  DiskSettings client_settings;  ///< The settings as they were when the present client arrived.
  int client_socket = -1;        ///< The present client's connection.
};

/// Thread: the disk's; every call may block. Workers may use the session, the tracker, and buffer()
/// for a slot that is in use.
class DiskAttachment {
 public:
  /// Waits for a target that is not up, for as long as `wanted` returns true.
  /// Errors: kCancelled if it returned false; the target's refusal.
  static Result<std::unique_ptr<DiskAttachment>> open(DiskConfig& config, std::size_t memory_slots,
                                                      const std::function<bool()>& wanted);

  [[nodiscard]] DiskConfig& config() const { return config_; }
  [[nodiscard]] DiskStatusTracker& tracker() const { return *config_.tracker; }
  [[nodiscard]] const os::EventFd& event_fd() const { return tracker().event_fd(); }
  [[nodiscard]] const LogCallback& log_sink() const { return config_.options.log; }
  [[nodiscard]] initiator::Session& session() const { return *session_; }
  /// `read_only` is set if either the volume or the disk is read-only.
  [[nodiscard]] DiskInfo info() const;
  [[nodiscard]] std::uint64_t identity() const { return session_->status().last_path.identity; }
  Result<Queue> open_queue(std::uint32_t depth) { return disk_.open_queue(depth); }

  /// `memory` is a shared mapping of `fd`. It must stay mapped until it is removed or this ends.
  Result<> add_memory(std::uint32_t slot, std::span<std::byte> memory, int fd,
                      std::uint64_t fd_offset_bytes);
  Result<> remove_memory(std::uint32_t slot);
  /// Whether some memory could not be registered safely. Once true, it stays true: buffer() may be
  /// empty, and each queue needs a BounceBuffer before it uses that memory.
  [[nodiscard]] bool copies() const { return memory_use_ == MemoryUse::kCopied; }
  Result<std::unique_ptr<BounceBuffer>> make_bounce_buffer();
  [[nodiscard]] const Buffer& buffer(std::uint32_t slot) const { return buffers_[slot]; }

  /// Ends the session, because this client was served a different volume before.
  void fail_identity_mismatch();
  /// Runs `wait`. If that outlasts the stop timeout, abandons the session, so its requests fail.
  void with_watchdog(const std::function<void()>& wait);
  [[nodiscard]] bool abandoned() const;
  /// Replaces a session that the watchdog has abandoned. Its queues must have been destroyed.
  Result<> reconnect();

 private:
  struct ClientMemory {
    std::span<std::byte> bytes;
    os::Fd fd;
    std::uint64_t fd_offset_bytes;
  };

  DiskAttachment(DiskConfig& config, std::shared_ptr<initiator::Session> session,
                 std::size_t memory_slots);
  Result<Buffer> register_with(initiator::Session& session, const ClientMemory& memory);
  void note_memory_use(MemoryUse use, std::string_view why = {});

  DiskConfig& config_;
  MemoryUse memory_use_ = MemoryUse::kNone;
  std::shared_ptr<initiator::Session> session_;
  Disk disk_;
  std::map<std::uint32_t, ClientMemory> memory_;
  std::vector<Buffer> buffers_;
};

}  // namespace farblock::bridge
