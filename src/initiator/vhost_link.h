// The connection to a vhost-user-blk server, and the thread that watches and restores it.
#pragma once

#include <atomic>
#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <thread>

#include "farblock/disk.h"
#include "os/fd.h"
#include "virtio/blk.h"
#include "virtio/front_end.h"

namespace farblock::initiator {

/// When the server restarts, the link reconnects if the server tracks requests in flight. When a
/// ring gets no answer for DiskOptions::io_timeout, the link *fails*, for good.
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
  [[nodiscard]] std::uint64_t size_bytes() const {
    return size_bytes_.load(std::memory_order_relaxed);
  }

  /// The link has failed or is about to, so that what the server reads may no longer reach us.
  [[nodiscard]] bool failing() const { return failing_.load(); }
  /// kOk until the link has failed. From then on the server cannot reach the memory that is `ours`.
  /// Every ring's call descriptor is signalled.
  [[nodiscard]] Errc failure() const { return failure_.load(std::memory_order_acquire); }
  [[nodiscard]] std::string failure_message() const;
  /// Whether a server may yet answer, and so touch the memory that is not ours.
  [[nodiscard]] bool connected() const { return connected_.load(std::memory_order_acquire); }

  /// The memory's address for descriptors. If it is `ours`, `fd` must stay open until unshare().
  Result<std::uint64_t> share(std::span<std::byte> memory, int fd, std::uint64_t fd_offset_bytes,
                              bool ours);
  void unshare(std::uint64_t address);
  Result<virtio::FrontEnd::StartedRing> start_ring(const virtio::FrontEnd::RingPlan& plan);
  void stop_ring(std::uint32_t index);

 private:
  struct OwnMemory {
    std::span<std::byte> bytes;
    int fd;
  };
  struct WatchedRing {
    virtio::FrontEnd::RingPlan plan;
    std::uint16_t used = 0;
    TimePoint moved;
  };

  VhostLink(std::string path, DiskOptions options, std::unique_ptr<virtio::FrontEnd> front_end,
            os::EventFd stop);
  Result<> await_connection(std::unique_lock<std::mutex>& lock);
  Result<virtio::blk::Config> read_config();
  void watch();
  void hung_up();
  void reconnect();
  void look_for_stalls();
  void give_up(Error why);

  const std::string path_;
  const DiskOptions options_;
  const std::uint64_t features_;
  const std::uint32_t ring_count_;
  virtio::blk::Config config_{};
  std::atomic<std::uint64_t> size_bytes_{0};
  std::atomic<bool> failing_{false};
  std::atomic<Errc> failure_{Errc::kOk};
  std::string failure_message_;  // Written once, before failure_.
  std::atomic<bool> connected_{true};

  std::mutex mutex_;
  std::condition_variable changed_;
  std::unique_ptr<virtio::FrontEnd> front_end_;
  std::map<std::uint64_t, OwnMemory> own_memory_;
  std::map<std::uint32_t, WatchedRing> rings_;

  os::EventFd stop_;
  std::jthread watcher_;
};

}  // namespace farblock::initiator
