// A disk that Python has open: its queues, its allocated memory, and its end.
#pragma once

#include <condition_variable>
#include <map>
#include <string>
#include <thread>

#include "disk/transfer_queue.h"

namespace farblock::python::disk {

/// Thread: any. It touches no Python object. Fork: a child may call only inherited().
class OpenDisk : public std::enable_shared_from_this<OpenDisk> {
 public:
  /// Opens the disk and its first queue. Blocks. The owner must call begin_close() in the end.
  static Result<std::shared_ptr<OpenDisk>> open(const std::vector<std::string>& addresses,
                                                const DiskOptions& options);

  [[nodiscard]] bool inherited() const { return process_.inherited(); }
  [[nodiscard]] bool closed() const { return signals_->closing; }
  /// For the library's other calls. The volume stays attached while the result is held.
  /// Errors: kInvalidArgument if the disk is closed.
  [[nodiscard]] Result<std::shared_ptr<Attachment>> attachment() const;

  /// Checks all ranges of a new transfer, so that a bad one starts nothing, and drops empty ones.
  /// Sets its `memory` if it needs no copy.
  Result<> prepare(Transfer& transfer);
  /// The error of a transfer that has failed.
  [[nodiscard]] Error error_of(const Transfer& transfer) const;

  /// Allocates memory that transfers use with no copy, until forget(). Blocks.
  Result<std::shared_ptr<Pages>> allocate(std::size_t size_bytes);
  void forget(const Pages& pages);

  /// An event loop runs all its transfers on this one queue.
  [[nodiscard]] const std::shared_ptr<TransferQueue>& first_queue() const { return first_queue_; }

  /// Returns a queue for a blocking call, or null after `limit`. If all are in use, it has another
  /// opened in the background. A closed disk returns a queue that cancels each transfer.
  std::shared_ptr<TransferQueue> take_queue(std::chrono::nanoseconds limit);
  void put_back(const TransferQueue& queue);
  /// Advances the queue in the background until the abandoned transfer is done, and puts it back.
  void drain(std::shared_ptr<TransferQueue> queue, std::shared_ptr<Transfer> transfer);

  /// Cancels all transfers, and detaches from the volume, in the background.
  void begin_close();
  /// Returns whether that has ended within `limit`.
  [[nodiscard]] bool await_closed(std::chrono::nanoseconds limit) const;

 private:
  struct PooledQueue {
    std::shared_ptr<TransferQueue> queue;
    unsigned users = 0;
    std::thread::id thread{};  ///< Of the call that has it.
  };

  OpenDisk() = default;
  Result<> check_range(Op op, const Range& range);
  [[nodiscard]] std::string cause_of(Errc status) const;
  void find_memory(Transfer& transfer) const;
  void add_queue();

  const ProcessMark process_;
  const std::shared_ptr<DiskSignals> signals_ = std::make_shared<DiskSignals>();
  // These do not change after open().
  bool writable_ = false;
  DiskInfo first_info_;
  std::chrono::milliseconds io_timeout_{};
  std::shared_ptr<TransferQueue> first_queue_;
  std::shared_future<void> detached_;

  std::atomic<std::uint64_t> size_bytes_{0};  // As last seen. The volume may have grown since.

  mutable std::mutex mutex_;
  std::condition_variable queue_freed_;
  std::shared_ptr<Attachment> attachment_;
  std::map<const std::byte*, std::shared_ptr<Registration>> registrations_;  // By Python's address.
  std::vector<PooledQueue> queues_;
  std::chrono::steady_clock::time_point next_growth_;  // When another queue may be opened.
};

}  // namespace farblock::python::disk
