#include "os/process/exit_deadline.h"

#include <sys/time.h>

#include <atomic>
#include <csignal>
#include <cstdlib>

namespace farblock::os {
namespace {

std::atomic<Duration> exit_timeout{};

}  // namespace

void set_exit_deadline(Duration timeout) {
  std::signal(SIGALRM, [](int) { std::_Exit(EXIT_FAILURE); });
  exit_timeout = timeout;
  renew_exit_deadline();
}

void renew_exit_deadline() {
  const auto microseconds =
      std::chrono::ceil<std::chrono::microseconds>(exit_timeout.load()).count();
  if (microseconds == 0) return;
  const itimerval timer{.it_value = {microseconds / 1'000'000, microseconds % 1'000'000}};
  setitimer(ITIMER_REAL, &timer, nullptr);
}

}  // namespace farblock::os
