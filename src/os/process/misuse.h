// Noticing mistakes of the library's callers for which a call has no error to return.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "os/process/fork.h"

namespace farblock::os {

/// Prints "farblock: misuse: OBJECT MISTAKE", and aborts. Never for what a peer has sent.
[[noreturn]] void misuse(const char* object, const char* mistake);

/// What a public handle's smart pointer points to. Aborts if the handle, `object`, was moved from.
template <typename Pointer>
auto& not_moved_from(const Pointer& state, const char* object) {
  if (!state) [[unlikely]] {
    misuse(object, "was used after it had been moved from");
  }
  return *state;
}

/// Guards an object that is for one thread at a time, and for one process. The object may pass
/// between threads without notice. It is no lock: it sees a thread that comes during a marked call.
class CallerCheck {
 public:
  /// Marked calls of different kinds may nest; those of one kind may not.
  enum Kind : std::uint8_t { kPost, kPoll, kWait };

  /// Marks a call that admit() has let in, at the cost of two stores.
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

  /// The fast half of admit(), in three instructions: the thread is the one that came last.
  [[nodiscard]] bool is_usual() const {
    return usual_.load(std::memory_order_relaxed) == __builtin_thread_pointer();
  }
  [[nodiscard]] bool admit_slowly();
  /// Any thread: makes is_usual() false until the next admit_slowly().
  void interrupt() { usual_ = nullptr; }

  [[nodiscard]] bool is_in(Kind kind) const { return marks_[kind].load(std::memory_order_relaxed); }
  /// Any thread. Whether the thread that came last is this one.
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
