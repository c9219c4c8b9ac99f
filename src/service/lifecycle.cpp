// The signals and limits behind service/lifecycle.h.
#include "service/lifecycle.h"

#include <sys/resource.h>
#include <sys/time.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>

#include "os/error.h"
#include "os/text.h"
#include "os/worker_count.h"

namespace farblock::service {
namespace {

constexpr Duration kStopWithin = std::chrono::seconds(4);
constexpr itimerval kLastResort{.it_value = {.tv_sec = 4, .tv_usec = 700'000}};

sigset_t stop_signals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGINT);
  sigaddset(&signals, SIGTERM);
  return signals;
}

// Every connection, queue and shared region takes descriptors, and the usual soft limit is 1024.
void raise_descriptor_limit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

// For a hang that no deadline covers, such as a log that nobody reads.
void arm_last_resort() {
  std::signal(SIGALRM, [](int) { std::_Exit(EXIT_FAILURE); });
  setitimer(ITIMER_REAL, &kLastResort, nullptr);
}

std::string describe_workers(const std::vector<unsigned>& cpus) {
  if (cpus.empty()) return fmt::format("{}, unpinned", os::worker_count(cpus));
  std::vector<std::string> cores;
  cores.reserve(cpus.size());
  for (const unsigned cpu : cpus) cores.push_back(std::to_string(cpu));
  return fmt::format("{}, pinned to cores {}", cpus.size(), join(cores, ", "));
}

std::string describe_rdma(const fabric::DomainOptions& fabric) {
  std::vector<std::string> parts;
  if (!fabric.device.empty()) parts.push_back("device " + fabric.device);
  if (fabric.traffic_class) parts.push_back(fmt::format("traffic class {}", *fabric.traffic_class));
  if (fabric.service_level) parts.push_back(fmt::format("service level {}", *fabric.service_level));
  if (fabric.shared_receive_queue) parts.emplace_back("shared receive queue");
  return join(parts, ", ");
}

}  // namespace

void begin(std::string_view daemon, const std::vector<unsigned>& cpus,
           const fabric::DomainOptions& fabric, const LogCallback& sink) {
  raise_descriptor_limit();
  log(sink, LogLevel::kInfo, "farblock {} {}, process {}", version(), daemon, getpid());
  log(sink, LogLevel::kInfo, "workers: {}", describe_workers(cpus));
  if (const std::string rdma = describe_rdma(fabric); !rdma.empty()) {
    log(sink, LogLevel::kInfo, "rdma: {}", rdma);
  }
}

void hold_stop_signals() {
  const sigset_t signals = stop_signals();
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

void serve(const std::vector<std::string>& addresses, const std::function<Result<>(Duration)>& stop,
           const LogCallback& sink) {
  const std::string ready = fmt::format("ready {}\n", join(addresses, " "));
  // Not through stdio: a reader that has gone is no reason to stop, or to fail at the end.
  if (write(STDOUT_FILENO, ready.data(), ready.size()) < 0) {
    log(sink, LogLevel::kWarning, "cannot print the ready line: {}", errno_error(errno).message);
  }

  const sigset_t signals = stop_signals();
  int received = 0;
  sigwait(&signals, &received);
  arm_last_resort();
  log(sink, LogLevel::kInfo, "stopping on {}", received == SIGINT ? "SIGINT" : "SIGTERM");
  if (const Result<> stopped = stop(kStopWithin); !stopped) {
    log(sink, LogLevel::kError, "did not stop cleanly: {}", stopped.error().message);
    std::_Exit(EXIT_FAILURE);
  }
  log(sink, LogLevel::kInfo, "stopped");
}

}  // namespace farblock::service
