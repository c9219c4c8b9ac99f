// Small blocking reads and writes of many threads, on one Queue.
#pragma once

#include <farblock/disk.h>

#include <array>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "os/fd.h"
#include "os/thread/contention_detector.h"

namespace farblock::nbd {

/// nbdkit has a thread for each request. In a Disk's own blocking calls each of them polls a queue,
/// and they take the processors from each other and from the target. Here a thread that is not
/// answered at once sleeps, while one of them polls for all. Thread: any.
class SharedQueue {
 public:
  static Result<std::unique_ptr<SharedQueue>> open(Disk& disk);

  [[nodiscard]] std::size_t max_request_bytes() const { return max_request_bytes_; }

  /// Whole blocks, at most max_request_bytes(). Each blocks until its request has completed.
  Errc read(std::uint64_t offset_bytes, std::span<std::byte> data);
  Errc write(std::uint64_t offset_bytes, std::span<const std::byte> data, IoOptions options);

 private:
  static constexpr std::uint32_t kSlots = 64;
  static constexpr std::uint32_t kSlotBytes = 64 * 1024;

  // A request, and the part of the buffer with its number.
  struct Slot {
    bool pending = false;
    Errc status = Errc::kOk;
    std::condition_variable changed;
  };
  using Lock = std::unique_lock<std::mutex>;

  SharedQueue(Buffer buffer, Queue queue, os::EventFd alarm, const DiskInfo& info);

  std::byte* memory_of(std::size_t slot) { return buffer_.data() + slot * kSlotBytes; }
  std::size_t take_slot(Lock& lock);
  void free_slot(std::size_t slot);
  Errc await(Lock& lock, std::size_t slot);
  bool yield(Lock& lock);
  void poll_until_done(Lock& lock, const Slot& own);
  bool collect();
  void sleep_on_queue(Lock& lock);

  Buffer buffer_;
  Queue queue_;              // Goes first, so that the buffer is free by then.
  const os::EventFd alarm_;  // Ends sleep_on_queue().
  const std::size_t max_request_bytes_;
  const std::size_t depth_;

  std::mutex mutex_;  // For the queue, and all below.
  std::array<Slot, kSlots> slots_;
  std::vector<std::size_t> free_slots_;
  std::condition_variable slot_freed_;
  os::ContentionDetector contention_;
  std::int64_t completed_ = 0;
  bool has_poller_ = false;
  bool poller_sleeps_ = false;
};

}  // namespace farblock::nbd
