// Takes a few busy sockets out of an epoll set, and has every poll read them instead. In the set,
// each arriving packet would cost a wake-up call.
#pragma once

#include <algorithm>
#include <cstdint>

#include "net/socket_set.h"
#include "os/clock.h"
#include "os/intrusive_list.h"

namespace farblock::net {

/// `Owner` has a socket, and these functions:
///
///   bool poll()         Tries the socket, and returns whether anything happened.
///   bool watch_again()  Puts the socket back into the set. Returns false if that has failed.
///
/// Thread: its set's.
template <typename Owner>
class BusySockets {
 public:
  /// A member of its owner, which calls remove() before it is destroyed.
  class Entry {
   public:
    explicit Entry(Owner& owner) : owner_(owner) {}
    [[nodiscard]] bool is_polled() const { return link_.linked(); }

   private:
    friend BusySockets;
    Owner& owner_;
    typename os::IntrusiveList<Entry>::Entry link_{this};
    bool worked_ = false;
    unsigned events_awake_ = 0;  // Socket events since the thread last slept.
    std::uint64_t sleeps_ = 0;   // The count of sleeps at the last of those.
  };

  /// Counts an event of a socket in the set. After true, its owner must take it out of the set.
  bool becomes_polled(Entry& entry) {
    if (std::exchange(entry.sleeps_, sleeps_) != sleeps_) entry.events_awake_ = 0;
    if (++entry.events_awake_ < kEventsToStartPolling || count_ == kMaxPolled) return false;
    polled_.add(entry.link_);
    ++count_;
    entry.worked_ = true;
    return true;
  }

  void remove(Entry& entry) {
    if (entry.is_polled()) --count_;
    entry.link_.unlink();
    entry.events_awake_ = 0;
  }

  /// Polls the busy sockets, and the set if that is due. Returns whether anything happened.
  bool poll(SocketSet& set) {
    bool worked = false;
    polled_.for_each([&](Entry& entry) {
      if (entry.owner_.poll()) worked = entry.worked_ = true;
    });
    if (!should_check_set()) return worked;
    const bool found = set.dispatch();
    empty_checks_ = found ? 0 : std::min(empty_checks_ + 1, kChecksUntilQuiet);
    return worked || found;
  }

  /// Puts all sockets back into the set, before a sleep. Returns false if one has failed.
  bool arm() {
    ++sleeps_;
    bool failed = false;
    polled_.for_each([&](Entry& entry) { failed |= !stop_polling(entry); });
    return !failed;
  }

 private:
  static constexpr unsigned kMaxPolled = 4;
  // Leaving the set and coming back costs two system calls, so only a busy socket does it.
  static constexpr unsigned kEventsToStartPolling = 4;
  // While sockets are polled, a quiet set is checked only once in this many polls.
  static constexpr unsigned kPollsPerCheck = 16;
  // The set counts as quiet after this many checks that found nothing.
  static constexpr unsigned kChecksUntilQuiet = 256;

  bool stop_polling(Entry& entry) {
    remove(entry);
    return entry.owner_.watch_again();
  }

  bool should_check_set() {
    if (polled_.empty()) return true;
    if (const TimePoint time = os::coarse_now(); time != tick_) {
      tick_ = time;
      polled_.for_each([this](Entry& entry) {
        if (!std::exchange(entry.worked_, false)) stop_polling(entry);
      });
      return true;
    }
    return empty_checks_ < kChecksUntilQuiet || ++polls_ % kPollsPerCheck == 0;
  }

  os::IntrusiveList<Entry> polled_;
  unsigned count_ = 0;
  std::uint64_t sleeps_ = 0;
  TimePoint tick_;
  unsigned polls_ = 0;
  unsigned empty_checks_ = 0;
};

}  // namespace farblock::net
