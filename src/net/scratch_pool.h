// Large buffers that a worker's connections borrow only while they need one.
#pragma once

#include <algorithm>
#include <vector>

#include "os/clock.h"
#include "os/memory/mapping.h"
#include "os/text/units.h"

namespace farblock::net {

/// Grows with the buffers in use, and shrinks when that load has passed. Thread: its worker's.
class ScratchPool {
 public:
  /// Sixteen TLS records, with their overhead.
  static constexpr std::size_t kBytes = 260 * kKiB;

  /// Holds one buffer of the pool, or none. The pool must outlive it.
  class Buffer {
   public:
    explicit Buffer(ScratchPool& pool) : pool_(pool) {}
    ~Buffer() { release(); }

    /// Returns false if it holds none and memory has run out.
    [[nodiscard]] bool acquire() { return data() != nullptr || pool_.take_free(memory_); }
    void release() {
      if (data() != nullptr) pool_.free_.push_back(std::move(memory_));
    }
    [[nodiscard]] std::byte* data() const { return memory_.data(); }

   private:
    ScratchPool& pool_;
    os::Mapping memory_;
  };

  /// Frees the buffers that have been idle for a while. Call it off the I/O path.
  void trim(TimePoint now) {
    if (now < next_trim_) return;
    next_trim_ = now + kTrimEvery;
    const std::size_t unused = min_free_ - std::min(min_free_, kKept);
    free_.erase(free_.begin(), free_.begin() + static_cast<std::ptrdiff_t>(unused));
    min_free_ = free_.size();
  }

 private:
  static constexpr Duration kTrimEvery = std::chrono::milliseconds(400);
  static constexpr std::size_t kKept = 2;

  // Takes the one that was released last, which is likely to be in the processor's cache.
  bool take_free(os::Mapping& to) {
    if (free_.empty()) {
      auto made = os::Mapping::anonymous(kBytes);
      if (!made) return false;
      free_.push_back(std::move(*made));
    }
    to = std::move(free_.back());
    free_.pop_back();
    min_free_ = std::min(min_free_, free_.size());
    return true;
  }

  std::vector<os::Mapping> free_;
  std::size_t min_free_ = 0;  // Since the last trim.
  TimePoint next_trim_;
};

}  // namespace farblock::net
