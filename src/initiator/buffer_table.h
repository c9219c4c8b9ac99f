// Which of a disk's buffers exist, and which of them unfinished requests use.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "farblock/disk.h"
#include "os/process/fork.h"
#include "protocol/native/io.h"

namespace farblock::initiator {

/// The buffers of one request. Its queue writes them with plain stores, and the thread that
/// releases a buffer reads them. So requests share no reference count between cores.
class RequestBuffers {
 public:
  void set(std::span<const Segment> segments) {
    if (segments.size() != 1) [[unlikely]] {
      return set_list(segments);
    }
    only_.store(segments.front().memory, std::memory_order_release);
    count_.store(1, std::memory_order_release);
  }
  /// Call it once the request can no longer touch their memory.
  void clear() { count_.store(0, std::memory_order_release); }
  /// Thread: any.
  [[nodiscard]] bool contains(const Memory& memory) const;

 private:
  friend class QueueBuffers;
  void set_list(std::span<const Segment> segments);

  std::atomic<std::size_t> count_{0};
  std::atomic<const Memory*> only_{nullptr};
  const Memory** list_ = nullptr;  // Used if there are several segments.
};

class QueueBuffers {
 public:
  QueueBuffers(std::size_t depth, std::size_t max_segments);
  RequestBuffers& operator[](std::size_t slot) { return requests_[slot]; }
  /// Thread: any.
  [[nodiscard]] bool contains(const Memory& memory) const;

 private:
  std::vector<RequestBuffers> requests_;
  std::unique_ptr<const Memory*[]> lists_;  // Its pages are touched only when used.
};

/// A Segment can outlive its Buffer, so it carries an id that no other buffer of the process ever
/// has. The id's low bits are its index in this table. Thread: any.
class BufferTable {
 public:
  BufferTable();

  /// Whether the buffer exists, and is this disk's. It takes no lock.
  [[nodiscard]] bool has(std::uint64_t id) const {
    return ids_[id % kSize].load(std::memory_order_relaxed) == id;
  }
  /// Returns a new id. Errors: kNoResources.
  Result<std::uint64_t> add();
  /// Does nothing the second time.
  void remove(std::uint64_t id);

  void add_queue(const QueueBuffers& queue);
  void remove_queue(const QueueBuffers& queue);
  [[nodiscard]] bool is_in_use(const Memory& memory) const;

  /// Keeps the memory of a destroyed Buffer until release_unused() finds no request that uses it.
  void defer_release(std::shared_ptr<Memory> memory);
  /// May block.
  void release_unused();

  const os::ProcessMark process;

 private:
  static constexpr std::size_t kSize = protocol::kMaxRegions;
  /// What a free entry holds. No id that has this index equals it.
  static constexpr std::uint64_t free_mark(std::uint64_t index) { return ~index; }

  [[nodiscard]] bool any_queue_uses(const Memory& memory) const;

  std::array<std::atomic<std::uint64_t>, kSize> ids_;
  mutable std::mutex mutex_;
  std::vector<const QueueBuffers*> queues_;
  std::vector<std::shared_ptr<Memory>> deferred_;
};

}  // namespace farblock::initiator
