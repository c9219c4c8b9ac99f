// The connection to a vhost-user-blk server, and the thread that watches and restores it.
#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "farblock/disk.h"
#include "initiator/vhost/ring.h"

namespace farblock::initiator {

/// When the server has gone, the link reconnects and gives it the rings again. While the server has
/// a request that has timed out, the link is *held*: no queue may offer another, or a late write
/// could land after it. It *fails*, for good, only if another disk comes back.
/// Thread: any. The calls that return a Result or take something away may block.
class VhostLink {
 public:
  static constexpr std::uint32_t kMaxDepth = 1024;

  static Result<std::shared_ptr<VhostLink>> open(const std::string& path,
                                                 const DiskOptions& options);
  ~VhostLink();

  [[nodiscard]] bool has(std::uint64_t feature) const { return (features_ & feature) != 0; }
  /// As it was at first.
  [[nodiscard]] const virtio::blk::Config& config() const { return config_; }
  [[nodiscard]] std::uint32_t ring_count() const { return ring_count_; }
  [[nodiscard]] Duration io_timeout() const { return options_.io_timeout; }
  [[nodiscard]] std::uint64_t size_bytes() const {
    return size_bytes_.load(std::memory_order_relaxed);
  }
  /// Asks for the size if no ring runs, because a server tells of a change only while one does.
  void refresh_size();

  /// Changes whenever one of the next three or a ring's state does. Rings that wait are then woken.
  [[nodiscard]] std::uint64_t news() const { return news_.load(); }
  /// The queues' only clock.
  [[nodiscard]] TimePoint time() const { return time_.load(); }
  [[nodiscard]] bool held() const { return stale_rings_.load() != 0; }
  [[nodiscard]] Errc failure() const { return failure_.load(); }
  [[nodiscard]] std::string explain(Errc status) const;

  // For a ring's queue. None blocks.
  FlushTracker& flush_tracker() { return flush_tracker_; }
  /// Before it gives up a request that the server has.
  void hold_for(VhostRing& ring);
  void note_timeout();
  /// It has made the ring kDown.
  void offer_again() const { bell_.signal(); }

  /// The memory's address for descriptors.
  Result<std::uint64_t> share(int fd, std::uint64_t fd_offset_bytes, std::uint64_t size_bytes);
  void unshare(std::uint64_t address);
  Result<> start_ring(const std::shared_ptr<VhostRing>& ring, int memory_fd);
  /// Stops the ring, now or once the server can be asked to.
  void retire(VhostRing& ring);

 private:
  VhostLink(std::string path, DiskOptions options, std::unique_ptr<virtio::FrontEnd> front_end,
            os::EventFd bell);
  [[nodiscard]] bool responsive() const { return connected_ && front_end_->usable() && !held(); }
  template <typename Step>
  auto when_responsive(std::unique_lock<std::mutex>& lock, const Step& step) -> decltype(step());
  Result<virtio::blk::Config> read_config();
  void follow_size();
  void watch();
  void hung_up();
  void reconnect();
  void tend_rings();
  void end_hold(VhostRing& ring);
  void clear_up();

  const std::string path_;
  const DiskOptions options_;
  const std::uint64_t features_;
  const std::uint32_t ring_count_;
  virtio::blk::Config config_{};
  FlushTracker flush_tracker_;

  alignas(kFalseSharingBytes) std::atomic<std::uint64_t> news_{1};
  std::atomic<std::uint64_t> size_bytes_{0};
  std::atomic<TimePoint> time_{};
  std::atomic<std::uint32_t> stale_rings_{0};
  std::atomic<std::size_t> rings_in_use_{0};
  std::atomic<Errc> failure_{Errc::kOk};
  std::atomic<bool> connected_{true};
  std::atomic<bool> timed_out_{false};  // In this outage.
  std::atomic<bool> stopping_{false};

  alignas(kFalseSharingBytes) std::mutex mutex_;
  std::condition_variable changed_;
  std::unique_ptr<virtio::FrontEnd> front_end_;
  std::vector<std::shared_ptr<VhostRing>> rings_;
  std::vector<std::uint64_t> released_;  // Memory of which the server has yet to be told.
  std::uint64_t servers_ = 0;            // How many may have taken a write cache with them.
  CacheEpoch epoch_{};
  Errc last_refusal_ = Errc::kOk;

  os::EventFd bell_;
  std::jthread watcher_;
};

}  // namespace farblock::initiator
