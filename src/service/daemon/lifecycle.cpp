#include "service/daemon/lifecycle.h"

#include <sys/resource.h>
#include <systemd/sd-daemon.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <set>

#include "os/error.h"
#include "os/process/exit_deadline.h"
#include "os/text/lists.h"
#include "os/thread/worker_count.h"
#include "service/admin/admin_server.h"
#include "service/log/log.h"
#include "service/metrics/metrics_server.h"

namespace farblock::service {
namespace {

constexpr Duration kStopWithin = std::chrono::seconds(4);
constexpr Duration kExitWithin = std::chrono::milliseconds(4700);

sigset_t signal_set(std::initializer_list<int> numbers) {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int number : numbers) sigaddset(&signals, number);
  return signals;
}

void block_signals(std::initializer_list<int> numbers) {
  const sigset_t signals = signal_set(numbers);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

// A worker that never sleeps and has less than a core is descheduled for milliseconds at a time.
void warn_of_too_few_cores(const std::vector<unsigned>& cpus, const LogCallback& sink) {
  const std::size_t workers = os::worker_count(cpus);
  auto cores =
      static_cast<double>(cpus.empty() ? workers : std::set(cpus.begin(), cpus.end()).size());
  cores = std::min(cores, os::cgroup_cpu_quota().value_or(cores));
  if (cores >= static_cast<double>(workers)) return;
  log(sink, LogLevel::kWarning,
      "busy polling needs a whole core for each worker, and --cpu or the cgroup's CPU quota allows "
      "{:g} for {}, so requests will wait for milliseconds; leave out --busy-poll",
      cores, workers);
}

[[noreturn]] void exit_at_once(int status) {
  flush_log();
  std::fflush(nullptr);
  std::_Exit(status);
}

// Every connection, queue and shared region takes descriptors, and the usual soft limit is 1024.
void raise_descriptor_limit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

std::string describe_workers(const std::vector<unsigned>& cpus) {
  if (cpus.empty()) return fmt::format("{}, unpinned", os::worker_count(cpus));
  return fmt::format("{}, pinned to cores {}", cpus.size(), fmt::join(cpus, ", "));
}

std::string describe_rdma(const fabric::DomainOptions& fabric) {
  std::vector<std::string> parts;
  if (!fabric.device.empty()) parts.push_back("device " + fabric.device);
  if (fabric.traffic_class) parts.push_back(fmt::format("traffic class {}", *fabric.traffic_class));
  if (fabric.service_level) parts.push_back(fmt::format("service level {}", *fabric.service_level));
  if (const auto timeout = fabric.ack_timeout) {
    parts.push_back(fmt::format("ACK timeout {} ms", timeout->count()));
  }
  if (fabric.shared_receive_queue) parts.emplace_back("shared receive queue");
  return join(parts, ", ");
}

std::string absolute_or_empty(const std::string& path) {
  std::error_code ignored;
  return path.empty() ? "" : std::filesystem::absolute(path, ignored).string();
}

void announce_ready(std::vector<std::string> words, const LogCallback& sink) {
  words.insert(words.begin(), "ready");
  const std::string line = join(words, " ") + "\n";
  flush_log();  // Whoever waits for the line can then read the startup log.
  // With stdio, a reader that has gone would make the process exit with an error.
  if (write(STDOUT_FILENO, line.data(), line.size()) < 0) {
    log(sink, LogLevel::kWarning, "cannot print the ready line: {}", errno_error(errno).message);
  }
  sd_notify(0, "READY=1");
}

// The reloader, the admin socket and the metrics port are closed when this returns.
Result<> serve_until_stopped(const Daemon& daemon, const Invocation& invocation,
                             const ProcessSettings& settings, const LogCallback& sink) {
  const auto started = Reloader::start(daemon.reload, sink);
  FARBLOCK_TRY(started);
  Reloader& reloader = **started;
  Result<std::unique_ptr<RequestServer>> metrics;
  if (!settings.metrics.empty()) metrics = start_metrics(settings.metrics, daemon.status, sink);
  FARBLOCK_TRY(metrics);
  const auto admin = start_admin({.kind = daemon.kind,
                                  .config_file = absolute_or_empty(invocation.config_file),
                                  .pool = daemon.pool,
                                  .status = daemon.status,
                                  .reload = [&reloader](bool force) { return reloader.run(force); },
                                  .resize = daemon.resize,
                                  .stop = reloader.stop_token(),
                                  .log = sink});
  announce_ready(daemon.addresses, sink);

  const sigset_t signals = signal_set({SIGINT, SIGTERM, SIGHUP});
  int received = 0;
  while (sigwait(&signals, &received) == 0 && received == SIGHUP) reloader.request();
  os::set_exit_deadline(kExitWithin);
  reloader.cancel();
  sd_notify(0, "STOPPING=1");
  log(sink, LogLevel::kInfo, "stopping on {}", received == SIGINT ? "SIGINT" : "SIGTERM");
  return {};
}

}  // namespace

LogCallback prepare_process(std::string_view kind, const Invocation& invocation,
                            const ProcessSettings& settings) {
  raise_descriptor_limit();
  block_signals({SIGHUP});
  LogCallback sink = open_log(settings.log_level);
  log(sink, LogLevel::kInfo, "farblock {} {}, process {}", version(), kind, getpid());
  if (!invocation.config_file.empty()) {
    log(sink, LogLevel::kInfo, "configuration: {}", absolute_or_empty(invocation.config_file));
  }
  log(sink, LogLevel::kInfo, "workers: {}{}", describe_workers(settings.cpus),
      settings.busy_poll ? ", busy polling" : "");
  if (settings.busy_poll) warn_of_too_few_cores(settings.cpus, sink);
  if (const std::string rdma = describe_rdma(settings.fabric); !rdma.empty()) {
    log(sink, LogLevel::kInfo, "rdma: {}", rdma);
  }
  return sink;
}

void block_stop_signals() { block_signals({SIGINT, SIGTERM}); }

Result<> serve(const Daemon& daemon, const Invocation& invocation, const ProcessSettings& settings,
               const LogCallback& sink) {
  Result<> served = serve_until_stopped(daemon, invocation, settings, sink);
  if (const Result<> stopped = daemon.stop(kStopWithin); !stopped) {
    if (!served) log(sink, LogLevel::kError, "{}", served.error().message);
    log(sink, LogLevel::kError, "did not stop cleanly: {}", stopped.error().message);
    exit_at_once(EXIT_FAILURE);
  }
  if (served) log(sink, LogLevel::kInfo, "stopped");
  return served;
}

// The handler that is registered last runs first.
void skip_destructors_at_exit() {
  on_exit([](int status, void*) { exit_at_once(status); }, nullptr);
}

}  // namespace farblock::service
