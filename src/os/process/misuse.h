// Detects those mistakes of the library's callers that a call cannot report as an error.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "os/process/fork.h"

namespace farblock::os {

/// Prints "farblock: misuse: OBJECT MISTAKE", and aborts. Never for what a peer has sent.
[[noreturn]] void misuse(const char* object, const char* mistake);

/// Dereferences a public handle's smart pointer. Aborts if the handle, `object`, was moved from.
template <typename Pointer>
auto& not_moved_from(const Pointer& state, const char* object) {
  if (!state) [[unlikely]] {
    misuse(object, "was used after it had been moved from");
  }
  return *state;
}

/// Checks that an object is used by one process, and by one thread at a time. The object may move
/// between threads. This is no lock: it only detects a thread that enters during a marked call.
class CallerCheck {
 public:
  /// Marked calls of different kinds may nest; those of one kind may not.
  enum Kind : std::uint8_t { kPost, kPoll, kWait };

  /// Marks a call that admit() has allowed, at the cost of two stores.
  class Call {
   public:
    Call(CallerCheck& check, Kind kind) : mark_(check.marks_[kind]) {
      mark_.store(true, std::memory_order_relaxed);
    }
    Call(const Call&) = delete;
    Call& operator=(const Call&) = delete;
    ~Call() { mark_.store(false, std::memory_order_relaxed); }

   private:
    std::atomic<bool>& mark_;
  };

  /// `object` is for the message, such as "a Queue".
  explicit CallerCheck(const char* object) : object_(object) {}

  /// False in a child of fork(). Aborts if another thread is in a marked call.
  [[nodiscard]] bool admit() { return is_usual() || admit_slowly(); }

  /// The fast half of admit(), in three instructions: this thread was the last caller.
  [[nodiscard]] bool is_usual() const {
    return usual_.load(std::memory_order_relaxed) == __builtin_thread_pointer();
  }
  [[nodiscard]] bool admit_slowly();
  /// Any thread: makes is_usual() false until the next admit_slowly().
  void interrupt() { usual_ = nullptr; }

  [[nodiscard]] bool is_in(Kind kind) const { return marks_[kind].load(std::memory_order_relaxed); }
  /// Any thread. Whether this thread was the last caller.
  [[nodiscard]] bool is_this_thread() const { return last_ == __builtin_thread_pointer(); }
  [[nodiscard]] bool inherited() const { return process_.inherited(); }

 private:
  std::atomic<const void*> usual_{nullptr};
  std::array<std::atomic<bool>, 3> marks_{};
  std::atomic<const void*> last_{nullptr};
  const char* object_;
  ProcessMark process_;
  ForkHook hook_{[this] { interrupt(); }};
};

}  // namespace farblock::os
