// Large buffers that a worker's links borrow while they need one, so that an idle link holds none.
#pragma once

#include <algorithm>
#include <vector>

#include "os/clock.h"
#include "os/memory/mapping.h"
#include "os/text/units.h"

namespace farblock::fabric::tcp {

/// Grows to the most that are out at once, and shrinks again when that load has passed.
/// Thread: its worker's.
class Buffers {
 public:
  /// Eight TLS records, with their overhead.
  static constexpr std::size_t kBytes = 132 * kKiB;

  /// Holds one buffer or none.
  class Loan {
   public:
    explicit Loan(Buffers& from) : from_(from) {}
    Loan(const Loan&) = delete;
    ~Loan() { give_back(); }

    /// False if it holds none and memory has run out.
    [[nodiscard]] bool take() { return data() != nullptr || from_.lend(memory_); }
    void give_back() {
      if (data() != nullptr) from_.free_.push_back(std::move(memory_));
    }
    [[nodiscard]] std::byte* data() const { return memory_.data(); }

   private:
    Buffers& from_;
    os::Mapping memory_;
  };

  /// Now and then, off the I/O path: frees those that have lain unused for a while.
  void trim(TimePoint now) {
    if (now < next_trim_) return;
    next_trim_ = now + kTrimEvery;
    const std::size_t unused = least_free_ - std::min(least_free_, kKept);
    free_.erase(free_.begin(), free_.begin() + static_cast<std::ptrdiff_t>(unused));
    least_free_ = free_.size();
  }

 private:
  static constexpr Duration kTrimEvery = std::chrono::milliseconds(400);
  static constexpr std::size_t kKept = 2;

  // The last that came back, which is likely to be in the processor's cache.
  bool lend(os::Mapping& to) {
    if (free_.empty()) {
      auto made = os::Mapping::anonymous(kBytes);
      if (!made) return false;
      free_.push_back(std::move(*made));
    }
    to = std::move(free_.back());
    free_.pop_back();
    least_free_ = std::min(least_free_, free_.size());
    return true;
  }

  std::vector<os::Mapping> free_;
  std::size_t least_free_ = 0;  // Since the last trim.
  TimePoint next_trim_;
};

}  // namespace farblock::fabric::tcp
