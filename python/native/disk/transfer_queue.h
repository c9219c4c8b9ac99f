// Runs transfers on one of the library's queues.
#pragma once

#include <chrono>
#include <deque>
#include <mutex>
#include <optional>

#include "disk/transfer.h"

namespace farblock::python::disk {

/// Splits transfers into requests, and starts them in order. Allocated memory goes to the target
/// as it is. Other memory is copied through a staging buffer, so that the target never sees it.
///
/// It has no thread: a transfer advances only during these calls.
/// Thread: any. It touches no Python object.
class TransferQueue {
 public:
  /// Blocks.
  static Result<std::shared_ptr<TransferQueue>> open(std::shared_ptr<Attachment> attachment,
                                                     std::shared_ptr<DiskSignals> signals);

  /// If the disk is closing, the transfer ends at once with kCancelled.
  void add(const std::shared_ptr<Transfer>& transfer);

  /// Returns true as soon as the transfer is no longer running, or false after `limit`.
  bool wait(Transfer& transfer, std::chrono::nanoseconds limit);

  /// For an event loop: does what can be done without waiting, and adds the tags of the transfers
  /// that have ended to `ended`. Returns true if the caller may sleep until fd() is readable.
  bool advance(std::vector<std::uint64_t>& ended);
  [[nodiscard]] int fd() const { return fd_; }

  /// Ends a running transfer with kCancelled. Afterwards nothing touches the caller's memory. If
  /// that is allocated memory, it first waits briefly for the requests in flight. If the transfer's
  /// state is then kAbandoned, someone must go on calling advance().
  void abandon(Transfer& transfer);

  /// Abandons all transfers, and closes the library's queue. Blocks.
  void close();

 private:
  struct Resources {
    std::shared_ptr<Attachment> attachment;
    Buffer staging;
    Queue queue;  // Destroyed first, so that no request uses the buffer.
  };
  /// A request in flight.
  struct Slot {
    Transfer* transfer = nullptr;
    Range range{};
    std::uint64_t staging_units = 0;  ///< A bit for each unit that it uses. None: it is not staged.
  };

  TransferQueue(Resources resources, std::shared_ptr<DiskSignals> signals, const DiskInfo& info,
                std::uint32_t depth);

  void start_waiting();
  bool start_request(Transfer& transfer);
  Errc post(const Slot& slot, std::uint64_t tag);
  std::uint64_t take_staging(std::uint64_t size_bytes);
  void complete(std::size_t count);
  void end_request(std::uint64_t tag, Errc status);
  void finish_if_idle(Transfer& transfer);
  bool drive(const Transfer& transfer, std::chrono::nanoseconds limit);
  void abandon_locked(Transfer& transfer);
  bool take_pages_back(const Transfer& transfer);

  const std::shared_ptr<DiskSignals> signals_;
  const int fd_;
  const std::uint64_t max_direct_bytes_;
  const std::uint64_t max_staged_bytes_;

  std::mutex mutex_;
  std::optional<Resources> resources_;             // Empty once it is closed.
  std::deque<std::shared_ptr<Transfer>> waiting_;  // Those with requests left to start.
  std::vector<Slot> slots_;
  std::vector<std::uint32_t> free_slots_;
  std::vector<IoCompletion> completions_;
  std::vector<std::uint64_t> ended_tags_;
  std::uint64_t used_staging_ = 0;
  std::uint64_t unsubmitted_bytes_ = 0;
  std::uint64_t copied_bytes_ = 0;  // By reads, since the last refill.
  bool stalled_ = false;  // abandon() has waited in vain, and nothing has completed since.
};

}  // namespace farblock::python::disk
