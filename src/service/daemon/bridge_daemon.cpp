// Runs a bridge, and keeps its disks in step with its settings.
#include <algorithm>

#include "initiator/address.h"
#include "os/text/lists.h"
#include "service/config/bridge_settings.h"
#include "service/daemon/daemons.h"
#include "service/daemon/lifecycle.h"

namespace farblock::service {
namespace {

using bridge::DiskSettings;
using Disks = std::vector<DiskSettings>;

constexpr Duration kRemoveDiskWithin = std::chrono::seconds(3);

void log_disk(const DiskSettings& disk, const LogCallback& sink) {
  std::string line = fmt::format("disk {}: {}", disk.socket, join(disk.addresses, " or "));
  if (disk.key) line += ", with a key";
  if (disk.read_only) line += ", read-only";
  if (!disk.serial.empty()) line += ", serial number " + disk.serial;
  if (disk.io_timeout != Duration::zero()) {
    line += fmt::format(", I/O timeout {:g} s", in_seconds(disk.io_timeout));
  }
  if (disk.force) line += ", to be taken by force";
  if (disk.fixed_memory) line += ", for a guest with fixed memory";
  sink(LogLevel::kInfo, line);
}

// Says which of the changes do not reach a client that is attached now.
std::string describe_change(const DiskSettings& old, const DiskSettings& wanted) {
  std::vector<std::string> later;
  if (old.read_only != wanted.read_only) later.emplace_back("read-only");
  if (old.serial != wanted.serial) later.emplace_back("serial");
  if (old.io_timeout != wanted.io_timeout) later.emplace_back("io-timeout");
  if (old.force != wanted.force) later.emplace_back("force");
  if (old.fixed_memory != wanted.fixed_memory) later.emplace_back("fixed-memory");
  if (later.empty()) return "changed disk " + old.socket;
  return fmt::format("changed disk {} ({} from its next client on)", old.socket,
                     join(later, " and "));
}

DiskSettings* find_disk(Disks& disks, const std::string& socket) {
  const auto found = std::ranges::find(disks, socket, &DiskSettings::socket);
  return found == disks.end() ? nullptr : &*found;
}

// A client must never find another volume behind its socket. Only the addresses can be compared.
bool may_be_same_volume(const DiskSettings& old, const DiskSettings& wanted) {
  const auto before = initiator::parse_paths(old.addresses);
  const auto now = initiator::parse_paths(wanted.addresses);
  const auto same = [](auto& a, auto& b) { return a.scheme == b.scheme && a.volume == b.volume; };
  return before && now && std::ranges::find_first_of(*now, *before, same) != now->end();
}

/// Keeps a running bridge's disks in step with its settings. Thread: one at a time.
class DiskSet {
 public:
  DiskSet(bridge::Bridge& bridge, bridge::Settings settings)
      : bridge_(bridge), settings_(std::move(settings)) {}

  /// After an error nothing has changed.
  Result<> update(Disks wanted, Changes& changes) {
    FARBLOCK_TRY(add_new(wanted, changes));
    Disks kept;
    for (const DiskSettings& old : settings_.disks) {
      if (const DiskSettings* const disk = find_disk(wanted, old.socket)) {
        kept.push_back(*disk == old || change(old, *disk, changes) ? *disk : old);
      } else {
        // The disk is removed even if it did not stop cleanly.
        const Result<> stopped = bridge_.remove_disk(old.socket, kRemoveDiskWithin);
        if (!stopped) changes.failures.push_back(stopped.error().message);
        changes.note("removed disk " + old.socket);
      }
    }
    settings_.disks = std::move(kept);
    return {};
  }

 private:
  Result<> add_new(const Disks& wanted, Changes& changes) {
    Disks added;
    for (const DiskSettings& disk : wanted) {
      if (find_disk(settings_.disks, disk.socket) != nullptr) continue;
      if (const Result<> one = bridge_.add_disk(disk); !one) {
        for (const DiskSettings& undone : added) {
          static_cast<void>(bridge_.remove_disk(undone.socket, kRemoveDiskWithin));
        }
        return fail(one.error(), "disk {}", disk.socket);
      }
      added.push_back(disk);
    }
    for (const DiskSettings& disk : added) {
      log_disk(disk, settings_.log);
      changes.note("added disk " + disk.socket);
      settings_.disks.push_back(disk);
    }
    return {};
  }

  bool change(const DiskSettings& old, const DiskSettings& wanted, Changes& changes) {
    if (!may_be_same_volume(old, wanted)) {
      changes.needing_restart.push_back(
          fmt::format("the volume or transport of disk {} (or remove it, reload, and add it again)",
                      old.socket));
      return false;
    }
    const Result<> changed = bridge_.change_disk(wanted);
    changes.note(describe_change(old, wanted), changed);
    return changed.has_value();
  }

  bridge::Bridge& bridge_;
  bridge::Settings settings_;  ///< With the disks that run now.
};

Disks with_access(Disks disks, const os::SocketAccess& access) {
  for (DiskSettings& disk : disks) disk.access = access;
  return disks;
}

}  // namespace

Result<> run_bridge(const Invocation& invocation) {
  const auto settings = load_bridge(invocation);
  FARBLOCK_TRY(settings);
  if (invocation.check_only) return {};
  const ProcessSettings& process = settings->process;
  const LogCallback sink = prepare_process("bridge", invocation, process);
  bridge::Settings resolved = settings->bridge;
  resolved.disks = with_access(resolved.disks, process.sockets);
  resolved.cpus = process.cpus;
  resolved.busy_poll = process.busy_poll;
  resolved.fabric = process.fabric;
  resolved.log = sink;
  log(sink, LogLevel::kInfo, "timeouts: control {:g} s, stop {:g} s",
      in_seconds(resolved.control_timeout), in_seconds(resolved.stop_timeout));
  for (const DiskSettings& disk : resolved.disks) log_disk(disk, sink);
  for (const std::string& warning : settings->warnings) sink(LogLevel::kWarning, warning);

  const auto addresses = texts_of(resolved.disks, [](auto& one) { return "vhost:" + one.socket; });

  block_stop_signals();
  const auto started = bridge::Bridge::start(resolved);
  FARBLOCK_TRY(started);
  bridge::Bridge& bridge = **started;
  DiskSet disks(bridge, resolved);
  const auto reload = [&](const auto& /*request*/) -> Result<Changes> {
    const auto wanted = load_bridge(invocation);
    FARBLOCK_TRY(wanted);
    Changes changes{.needing_restart = needing_restart(process, wanted->process)};
    FARBLOCK_TRY(disks.update(with_access(wanted->bridge.disks, process.sockets), changes));
    return changes;
  };
  const auto stop = [&](Duration limit) { return bridge.stop(limit); };
  const auto status = [&] { return Snapshot{os::now(), bridge.status()}; };
  return serve({"bridge", addresses, status, reload, stop}, invocation, process, sink);
}

}  // namespace farblock::service
