// Keeps a child of fork() from using or closing its parent's connections and threads.
//
// All of this uses pthread_atfork(), so it does not see a raw clone() or _Fork().
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <utility>

#include "farblock/result.h"
#include "os/intrusive_list.h"

namespace farblock::os {

/// Remembers the process that created it, with no system call. Thread: any.
class ProcessMark {
 public:
  /// Whether the calling process is a child of that process.
  [[nodiscard]] bool inherited() const { return forks_then_ != forks; }

 private:
  friend class ForkHook;
  static std::uint32_t forks_so_far();

  static inline std::uint32_t forks = 0;  // Changes only in a child, while it has one thread.
  std::uint32_t forks_then_ = forks_so_far();
};

/// The error for a child's call on its parent's `object`, such as "Disk".
Error inherited_error(const char* object);

/// While the hook exists, fork() runs `in_child` in the child, which must be async-signal-safe.
/// Thread: any. Making and destroying one takes a process-wide lock.
class ForkHook {
 public:
  explicit ForkHook(std::function<void()> in_child);
  ~ForkHook();

 private:
  friend class ProcessMark;
  static void install();
  static void run_all();

  std::function<void()> in_child_;
  IntrusiveList<ForkHook>::Entry entry_{this};  // Linked until the hook has run.
};

/// For a ForkHook: replaces `socket` with a placeholder in the child. Otherwise the peer would not
/// see the parent close it. Destroy the hook before closing the socket.
std::function<void()> close_in_child(int socket);

/// Never frees `object`, and keeps it reachable, for leak checkers.
void keep_for_ever(const void* object);

/// For a destructor in a child: empties a smart pointer without destroying what it owns.
template <typename Pointer>
void leave_to_parent(Pointer& owner) {
  keep_for_ever(new Pointer(std::move(owner)));
}

/// For the destructor of a public handle: leaves its state to the parent if that is inherited().
template <typename Pointer>
void leave_if_inherited(Pointer& state) {
  if (state && state->inherited()) leave_to_parent(state);
}

/// The move assignment of such a handle. The old state goes through the handle's destructor.
template <typename Handle, typename Pointer>
Handle& move_assign(Handle& to, Handle& from, Pointer Handle::*state) {
  Handle old(std::move(from));
  std::swap(to.*state, old.*state);
  return to;
}

/// The process's one T, which is never destroyed. A child creates its own, because its parent's may
/// be locked or depend on threads that the child does not have.
template <typename T>
T& per_process() {
  struct Marked {
    ProcessMark mark;
    T value;
    Marked* parents;  // Kept reachable, for leak checkers.
  };
  static std::atomic<Marked*> present{nullptr};
  Marked* found = present.load(std::memory_order_acquire);
  if (found != nullptr && !found->mark.inherited()) return found->value;
  auto* const made = new Marked{{}, {}, found};
  if (present.compare_exchange_strong(found, made)) return made->value;
  delete made;
  return found->value;
}

}  // namespace farblock::os
