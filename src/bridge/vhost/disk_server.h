// The vhost-user-blk server of one disk.
#pragma once

#include <future>
#include <memory>
#include <thread>
#include <vector>

#include "bridge/disk_attachment.h"
#include "bridge/worker.h"

namespace farblock::virtio {
class BackEnd;
}

namespace farblock::bridge::vhost {

class BlkDevice;

/// Serves one client at a time. It has its own thread, called the disk's thread, which runs all
/// that may block for this disk. Thread: any.
class DiskServer {
 public:
  /// Errors: the socket's; what is wrong with the addresses, as far as that shows without a target.
  static Result<std::unique_ptr<DiskServer>> start(DiskConfig config,
                                                   const os::SocketAccess& access,
                                                   std::vector<Worker*> workers);
  ~DiskServer() { begin_stop(); }

  [[nodiscard]] const std::string& socket() const { return config_.socket; }
  [[nodiscard]] DiskStatusTracker& tracker() const { return *config_.tracker; }
  void begin_stop() const { stop_.signal(); }
  /// Returns the result of the stop, or nothing if it has not ended by `deadline`.
  [[nodiscard]] std::optional<Result<>> await_stop(TimePoint deadline) const;

 private:
  DiskServer(DiskConfig config, os::UnixListener listener, std::vector<Worker*> workers,
             os::EventFd stop);

  Result<> run();
  void describe_volume(const Result<std::shared_ptr<initiator::Session>>& started) const;
  os::Fd accept();
  std::optional<Result<>> serve(int client);
  Result<> handle_messages(int client, virtio::BackEnd& back_end, BlkDevice& device);
  void refuse_others(int client);
  [[nodiscard]] bool stopping() const { return os::wait_readable(stop_.fd(), {}); }
  [[nodiscard]] const LogCallback& log_sink() const { return config_.options.log; }

  DiskConfig config_;
  std::optional<os::UnixListener> listener_;
  std::vector<Worker*> workers_;
  os::EventFd stop_;
  std::optional<TimePoint> refuse_at_;  // Set while a second client waits.
  std::shared_future<Result<>> outcome_;
  std::jthread thread_;
};

}  // namespace farblock::bridge::vhost
