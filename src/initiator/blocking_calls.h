// Runs a Disk's blocking calls on a pool of queues, one for each call in progress.
#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <vector>

#include "initiator/backend.h"

namespace farblock::initiator {

/// Thread: any.
class BlockingCalls {
 public:
  /// `backend` must outlive this object.
  BlockingCalls(Backend& backend, bool writable);
  ~BlockingCalls();

  /// `request` has no segments. `data` is a read's or a write's memory. Only a read changes it.
  Result<> run(const IoRequest& request, std::byte* data = nullptr);

  /// Closes the queues that no call is using. Returns whether there were any.
  bool close_idle();

 private:
  class BounceQueue;

  Result<> check(const IoRequest& request, const DiskInfo& info) const;
  Result<std::unique_ptr<BounceQueue>> take(const DiskInfo& info);
  void put_back(std::unique_ptr<BounceQueue> queue);

  Backend& backend_;
  const bool writable_;
  std::mutex mutex_;
  std::condition_variable returned_;
  std::vector<std::unique_ptr<BounceQueue>> idle_;
  std::size_t taken_ = 0;  // Also counts the queues that are being opened.
};

}  // namespace farblock::initiator
