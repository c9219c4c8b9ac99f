// State that each worker keeps for itself, and that other threads can read.
#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <cstdint>
#include <memory>

#include "os/bytes.h"

namespace farblock::volume {
namespace detail {

inline constexpr unsigned kWorkerSlots = 64;

/// Threads get the slots in turn.
inline unsigned slot_of_this_thread() {
  static std::atomic<unsigned> threads{0};
  thread_local const unsigned slot = threads++ % kWorkerSlots;
  return slot;
}

}  // namespace detail

/// Gives each worker a State on cache lines of its own. Unlike with PerChannel, any thread can
/// visit them all. Beyond 64 workers some share a State, so a State must be made of atomics.
/// Thread: any. No call locks.
template <typename State>
class PerWorker {
 public:
  PerWorker() = default;
  PerWorker(const PerWorker&) = delete;
  PerWorker& operator=(const PerWorker&) = delete;
  ~PerWorker() {
    for (const std::atomic<Padded*>& slot : slots_) delete slot.load();
  }

  /// The calling thread's, which its first call makes from `arguments`. Threads that come and go
  /// should not call this, or they could make two workers share a State.
  template <typename... Arguments>
  State& own(const Arguments&... arguments) {
    const unsigned slot = detail::slot_of_this_thread();
    if ((used_.load() >> slot & 1) == 0) [[unlikely]] {
      auto* const made = new Padded{State(arguments...)};
      if (Padded* none = nullptr; !slots_[slot].compare_exchange_strong(none, made)) delete made;
      used_ |= std::uint64_t{1} << slot;
    }
    return slots_[slot].load()->state;
  }

  /// Visits every State that own() has returned so far.
  template <typename Visit>
  void for_each(Visit visit) const {
    for (std::uint64_t left = used_; left != 0; left &= left - 1) {
      visit(slots_[std::countr_zero(left)].load()->state);
    }
  }

 private:
  struct alignas(kFalseSharingBytes) Padded {
    State state;
  };

  std::atomic<std::uint64_t> used_{0};  // A bit for each slot that is filled.
  std::array<std::atomic<Padded*>, detail::kWorkerSlots> slots_{};
};

}  // namespace farblock::volume
