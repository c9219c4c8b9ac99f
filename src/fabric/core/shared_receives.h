// The tagged receives that a worker holds for all of its endpoints.
#pragma once

#include "fabric/core/slices.h"
#include "os/intrusive_list.h"

namespace farblock::fabric::detail {

class ReceiveMatcher;

/// Thread: its worker's.
class SharedReceives {
 public:
  struct Receive {
    Arguments arguments;
    std::uint64_t tag = 0;
    std::uint64_t mask = 0;
    std::uint64_t context = 0;
    std::uint64_t room_bytes = 0;
    std::uint32_t index = 0;
    bool in_use = false;
  };

  explicit SharedReceives(ArgumentStore& store) : store_(store) {}

  /// Implements Worker::receive_tagged().
  Errc post(std::uint64_t tag, std::uint64_t mask, std::span<const Slice> buffer,
            std::uint64_t context);
  /// Removes, with no completion, the receives that meet `condition`. Returns how many.
  template <typename Condition>
  std::size_t remove_if(Condition condition) {
    return posted_.remove_if([&](Receive* receive) {
      const bool matches = condition(*receive);
      if (matches) release(*receive);
      return matches;
    });
  }

  /// Removes the oldest matching receive, or returns null. The caller must release() it.
  Receive* take(std::uint64_t tag);
  void release(Receive& receive);

  /// Records a tagged message that has found no receive, and returns its order of arrival.
  std::uint64_t note_unexpected(os::IntrusiveList<ReceiveMatcher>::Entry& matcher) {
    with_unexpected_.add(matcher);
    return ++unexpected_so_far_;
  }

 private:
  ArgumentStore& store_;
  Pool<Receive> pool_;
  Fifo<Receive*> posted_;
  os::IntrusiveList<ReceiveMatcher> with_unexpected_;  // Some may have none left.
  std::uint64_t unexpected_so_far_ = 0;
};

}  // namespace farblock::fabric::detail
