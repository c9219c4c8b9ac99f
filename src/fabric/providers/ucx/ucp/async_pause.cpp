// Makes UCX's thread wait in a timer's callback. Timers run after a batch of descriptor events, so
// the thread holds no event for a descriptor that is closed meanwhile.
#include "fabric/providers/ucx/ucp/async_pause.h"

#include <ucs/async/async_fwd.h>

#include <future>
#include <memory>
#include <mutex>
#include <optional>

namespace farblock::fabric::ucx {
namespace {

// In UCX's clock ticks. A timer first fires when it is added, whatever its interval.
constexpr ucs_time_t kAtOnce = 1;
constexpr ucs_time_t kMinutes = ucs_time_t{1} << 40;

std::optional<int> add_timer(ucs_time_t interval, ucs_async_event_cb_t callback, void* argument) {
  int id = 0;
  const ucs_status_t status =
      ucs_async_add_timer(UCS_ASYNC_MODE_THREAD_MUTEX, interval, callback, argument, nullptr, &id);
  return status == UCS_OK ? std::optional(id) : std::nullopt;
}

class PausedThread {
 public:
  // Adding a timer fails only for lack of memory. The work then goes on without a pause.
  PausedThread() : turn_(turns), idle_timer_(add_timer(kMinutes, ignore, nullptr)) {
    if (!idle_timer_) return;
    auto signals = std::make_unique<Signals>(Signals{.resumed = resume_.get_future()});
    const std::future<void> paused = signals->paused.get_future();
    Signals* const given = signals.release();
    if (add_timer(kAtOnce, wait_in_callback, given)) {
      paused.wait();
    } else {
      signals.reset(given);
    }
  }

  ~PausedThread() {
    resume_.set_value();
    if (idle_timer_) ucs_async_remove_handler(*idle_timer_, /*sync=*/1);
  }

 private:
  struct Signals {
    std::promise<void> paused;
    std::future<void> resumed;
  };

  static void ignore(int /*timer*/, ucs_event_set_types_t /*events*/, void* /*argument*/) {}

  static void wait_in_callback(int timer, ucs_event_set_types_t /*events*/, void* argument) {
    const std::unique_ptr<Signals> signals(static_cast<Signals*>(argument));
    ucs_async_remove_handler(timer, /*sync=*/0);
    signals->paused.set_value();
    signals->resumed.wait();
  }

  static inline std::mutex turns;
  std::lock_guard<std::mutex> turn_;
  // UCX joins its thread when the last handler goes, which must not happen while that waits for us.
  std::optional<int> idle_timer_;
  std::promise<void> resume_;
};

// Both are trivial to destroy, because a static object's destructor may still need a pause.
thread_local unsigned pauses_of_this_thread = 0;
PausedThread* paused_thread = nullptr;  // Belongs to the thread that has a pause.

}  // namespace

AsyncPause::AsyncPause(bool needed) : needed_(needed) {
  if (needed_ && pauses_of_this_thread++ == 0) paused_thread = new PausedThread;
}

AsyncPause::~AsyncPause() {
  if (needed_ && --pauses_of_this_thread == 0) delete paused_thread;
}

}  // namespace farblock::fabric::ucx
