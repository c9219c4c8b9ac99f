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

  /// As Worker::receive_tagged() and cancel_receive().
  Errc post(std::uint64_t tag, std::uint64_t mask, std::span<const Slice> buffer,
            std::uint64_t context);
  Errc cancel(std::uint64_t context);
  /// Removes those whose memory may be gone; how many.
  std::size_t remove_abandoned();
  void clear();

  /// Takes out the oldest that matches, for release(). Null if there is none.
  Receive* take(std::uint64_t tag);
  void release(Receive& receive);

  /// For a tagged message that has found no receive; its number among the worker's.
  std::uint64_t note_unexpected(os::IntrusiveList<ReceiveMatcher>::Entry& matcher) {
    with_unexpected_.add(matcher);
    return ++unexpected_so_far_;
  }

 private:
  template <typename Condition>
  std::size_t remove_if(Condition condition);

  ArgumentStore& store_;
  Pool<Receive> pool_;
  Fifo<Receive*> posted_;
  os::IntrusiveList<ReceiveMatcher> with_unexpected_;  // Some may have none left.
  std::uint64_t unexpected_so_far_ = 0;
};

}  // namespace farblock::fabric::detail
