// Checks a bridge's settings and runs it.
#include <set>

#include "initiator/address.h"
#include "os/error.h"
#include "os/text.h"
#include "os/thread.h"
#include "service/daemons.h"
#include "service/lifecycle.h"
#include "service/log.h"

namespace farblock::service {
namespace {

Result<> check(const bridge::Settings& settings) {
  for (const unsigned cpu : settings.cpus) FARBLOCK_TRY(os::check_cpu(cpu));
  std::set<std::string_view> sockets;
  for (const bridge::DiskSettings& disk : settings.disks) {
    FARBLOCK_TRY(initiator::parse_paths(disk.addresses));
    if (initiator::is_disk_address(disk.socket)) {
      return fail(Errc::kInvalidArgument,
                  "'{}' is an address; give the socket's path alone, such as vm.sock",
                  printable(disk.socket));
    }
    if (!sockets.insert(disk.socket).second) {
      return fail(Errc::kInvalidArgument, "two disks have the socket {}; give each its own",
                  disk.socket);
    }
  }
  return {};
}

std::string describe_limit(Duration limit) {
  return limit == Duration::zero() ? "none" : fmt::format("{:g} s", in_seconds(limit));
}

void log_settings(const bridge::Settings& settings) {
  log(settings.log, LogLevel::kInfo, "timeouts: control {}, I/O {}, stop {}",
      describe_limit(settings.control_timeout), describe_limit(settings.io_timeout),
      describe_limit(settings.stop_timeout));
  for (const bridge::DiskSettings& disk : settings.disks) {
    log(settings.log, LogLevel::kInfo, "disk {}: {}{}", disk.socket, join(disk.addresses, " or "),
        settings.force ? ", to be taken by force" : "");
  }
}

}  // namespace

Result<> run_bridge(const BridgeSettings& settings) {
  FARBLOCK_TRY(check(settings.bridge));
  const LogCallback sink = open_log(settings.log_level);
  bridge::Settings resolved = settings.bridge;
  resolved.log = sink;
  begin("bridge", resolved.cpus, resolved.fabric, sink);
  log_settings(resolved);
  for (const std::string& warning : settings.warnings) sink(LogLevel::kWarning, warning);

  std::vector<std::string> addresses;
  addresses.reserve(resolved.disks.size());
  for (const auto& disk : resolved.disks) addresses.push_back("vhost:" + disk.socket);

  hold_stop_signals();
  const auto bridge = bridge::Bridge::start(resolved);
  FARBLOCK_TRY(bridge);
  const auto stop = [&](Duration limit) { return (*bridge)->stop(limit); };
  serve(addresses, stop, sink);
  return {};
}

}  // namespace farblock::service
