// Tells whether a destructor runs because its thread has called exit().
#pragma once

namespace farblock::os {
namespace detail {
inline thread_local bool exiting = false;
}  // namespace detail

/// Makes thread_is_exiting() work on this thread.
inline void watch_for_exit() {
  // exit() destroys the calling thread's objects before any static one.
  struct Watch {
    ~Watch() { detail::exiting = true; }
  };
  thread_local const Watch watch;
}

/// Whether this thread, after watch_for_exit(), has called exit() or is ending.
inline bool thread_is_exiting() { return detail::exiting; }

}  // namespace farblock::os
