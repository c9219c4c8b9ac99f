// A Disk on a vhost-user-blk server: the connection, and the strand that monitors and restores it.
#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "initiator/backend.h"
#include "initiator/control/socket_watch.h"
#include "initiator/vhost/shared_ring.h"

namespace farblock::initiator::vhost {

/// If the server goes away, the session reconnects and gives it the rings again. While the server
/// has a request that has timed out, the session is *blocked*: no queue may send, because the old
/// write could land after a new one. The session *fails* for good only if another disk comes back.
/// Thread: any. Calls may block, except the accessors and where a comment says otherwise.
class Session final : public Backend, public std::enable_shared_from_this<Session> {
 public:
  static Result<std::shared_ptr<Session>> open(const std::string& path, const DiskOptions& options);
  ~Session() override;

  [[nodiscard]] DiskInfo info() const override;
  Result<std::unique_ptr<QueueBackend>> open_queue(std::uint32_t depth) override;
  Result<std::shared_ptr<Memory>> allocate(std::size_t size_bytes) override;
  Result<std::shared_ptr<Memory>> register_memory(std::span<std::byte> memory,
                                                  fabric::RegionOptions options) override;
  [[nodiscard]] std::string explain(Errc status) const override;

  [[nodiscard]] bool has(std::uint64_t feature) const { return (features_ & feature) != 0; }
  /// The configuration at the first connect.
  [[nodiscard]] const virtio::blk::Config& config() const { return config_; }
  [[nodiscard]] Duration io_timeout() const { return options_.io_timeout; }
  [[nodiscard]] std::uint64_t size_bytes() const {
    return size_bytes_.load(std::memory_order_relaxed);
  }

  /// Rises when one of the next three or a ring's state changes. Sleeping queues are then woken.
  [[nodiscard]] std::uint64_t change_count() const { return change_count_.load(); }
  /// The queues' only clock.
  [[nodiscard]] TimePoint time() const { return time_.load(); }
  [[nodiscard]] bool blocked() const { return blocking_rings_.load() != 0; }
  [[nodiscard]] Errc failure() const override { return failure_.load(); }

  // A ring's queue calls these four. None of them blocks.
  FlushTracker& flush_tracker() { return flush_tracker_; }
  /// Call it before failing a request that the server still has.
  void block_until_drained(SharedRing& ring);
  void log_timeout();
  /// Call it after making a ring kDown, so that the server gets the ring again.
  void wake() const { context_.strand()->wake(); }

  /// Lets the server map the memory. Returns its address for descriptors.
  Result<std::uint64_t> share(int fd, std::uint64_t fd_offset_bytes, std::uint64_t size_bytes);
  void unshare(std::uint64_t address);
  Result<> start_ring(const std::shared_ptr<SharedRing>& ring, int memory_fd);
  /// Stops the ring, now or once the server can be asked to.
  void retire(SharedRing& ring);

 private:
  Session(std::string path, DiskOptions options, std::unique_ptr<virtio::FrontEnd> front_end,
          ControlContext context);
  [[nodiscard]] bool responsive() const { return connected_ && front_end_->usable() && !blocked(); }
  template <typename Step>
  auto when_responsive(std::unique_lock<std::mutex>& lock, const Step& step) -> decltype(step());
  Result<virtio::blk::Config> read_config() const;
  void update_size() const;
  void warn_later(const Error& error) const;
  std::optional<TimePoint> step();
  void check_connection(std::unique_lock<std::mutex>& lock);
  void on_hang_up(std::unique_lock<std::mutex>& lock);
  void reconnect(std::unique_lock<std::mutex>& lock);
  /// The callback may call the disk, or destroy it.
  void log_unlocked(std::unique_lock<std::mutex>& lock, LogLevel level, const std::string& line);
  void service_rings();
  void unblock(SharedRing& ring);
  void release_retired();

  const std::string path_;
  const DiskOptions options_;
  const std::uint64_t features_;
  virtio::blk::Config config_{};
  DiskInfo info_;  // Without the size.
  FlushTracker flush_tracker_;

  alignas(kFalseSharingBytes) std::atomic<std::uint64_t> change_count_{1};
  mutable std::atomic<std::uint64_t> size_bytes_{0};
  std::atomic<TimePoint> time_{};
  std::atomic<std::uint32_t> blocking_rings_{0};
  std::atomic<std::size_t> rings_in_use_{0};
  std::atomic<Errc> failure_{Errc::kOk};
  std::atomic<bool> connected_{true};
  std::atomic<bool> timed_out_{false};  // A timeout of this outage has been logged.
  std::atomic<bool> stopping_{false};

  alignas(kFalseSharingBytes) mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::unique_ptr<virtio::FrontEnd> front_end_;
  std::vector<std::shared_ptr<SharedRing>> rings_;
  std::vector<std::uint64_t> released_;  // Memory of which the server has yet to be told.
  std::uint64_t lost_servers_ = 0;       // Each may have lost a write cache.
  CacheEpoch epoch_{};
  Errc last_refusal_ = Errc::kOk;

  const ControlContext context_;
  std::optional<SocketWatch> watch_;  // Only the strand uses it.
};

}  // namespace farblock::initiator::vhost
