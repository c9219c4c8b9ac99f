#include "service/daemon/disk_set.h"

#include <algorithm>

#include "initiator/address.h"
#include "local/host.h"
#include "os/text/lists.h"
#include "service/daemon/lifecycle.h"

namespace farblock::service {
namespace {

using bridge::DiskSettings;

constexpr Duration kRemoveDiskWithin = std::chrono::seconds(3);
constexpr Duration kResizeWithin = std::chrono::seconds(30);
// A resize that hangs must not keep the bridge from stopping.
constexpr Duration kResizeTurn = std::chrono::seconds(1);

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
  if (old.read_only != wanted.read_only) {
    later.emplace_back(wanted.read_only ? "read-only" : "read-only = false");
  }
  if (old.serial != wanted.serial) later.emplace_back("serial");
  if (old.io_timeout != wanted.io_timeout) later.emplace_back("io-timeout");
  if (old.force != wanted.force) later.emplace_back("force");
  if (old.fixed_memory != wanted.fixed_memory) later.emplace_back("fixed-memory");
  if (later.empty()) return "changed disk " + old.socket;
  return fmt::format("changed disk {} ({} from its next client on)", old.socket,
                     join(later, " and "));
}

const DiskSettings* find_disk(const std::vector<DiskSettings>& disks, const std::string& socket) {
  const auto found = std::ranges::find(disks, socket, &DiskSettings::socket);
  return found == disks.end() ? nullptr : &*found;
}

// Returns null for a disk that is not local.
const VolumeSettings* find_volume(const std::vector<VolumeSettings>& volumes,
                                  const std::string& socket) {
  const auto found = std::ranges::find(volumes, socket, &VolumeSettings::name);
  return found == volumes.end() ? nullptr : &*found;
}

// Only the addresses can be compared.
bool may_be_same_remote_volume(const DiskSettings& old, const DiskSettings& wanted) {
  const auto before = initiator::parse_paths(old.addresses);
  const auto now = initiator::parse_paths(wanted.addresses);
  const auto same = [](auto& a, auto& b) { return a.scheme == b.scheme && a.volume == b.volume; };
  return before && now && std::ranges::find_first_of(*now, *before, same) != now->end();
}

}  // namespace

Result<> DiskSet::start(const BridgeSettings& settings, CreatedFiles& created) {
  const ProcessSettings& process = settings.process;
  access_ = process.sockets;
  Disks disks = settings.bridge.disks;
  for (DiskSettings& disk : disks) {
    disk.access = access_;
    log_disk(disk, sink_);
  }
  local_ = settings.local.volumes;
  const std::string state_folder =
      local_.empty() ? "" : find_state_folder(settings.local, invocation_, sink_);
  auto opened = volumes_.open(settings.local, state_folder, created, disks.size() > 1);
  FARBLOCK_TRY(opened);

  block_stop_signals();
  FARBLOCK_TRY(
      assign(bridge_, bridge::Bridge::start({.cpus = process.cpus,
                                             .busy_poll = process.busy_poll,
                                             .control_timeout = settings.bridge.control_timeout,
                                             .stop_timeout = settings.bridge.stop_timeout,
                                             .fabric = process.fabric,
                                             .log = sink_})));
  if (!local_.empty()) FARBLOCK_TRY(start_host(state_folder, std::move(*opened)));
  for (const DiskSettings& disk : disks) FARBLOCK_TRY(bridge_->add_disk(disk));
  disks_ = std::move(disks);
  return {};
}

Result<> DiskSet::start_host(const std::string& state_folder,
                             std::vector<target::NamedVolume> volumes) {
  const auto host = bridge_->start_host(state_folder);
  FARBLOCK_TRY(host);
  for (target::NamedVolume& volume : volumes) FARBLOCK_TRY((*host)->add_volume(std::move(volume)));
  host_ = *host;
  return volumes_.start_retrying(**host);
}

Result<> DiskSet::update(BridgeSettings wanted, const ReloadRequest& request, Changes& changes) {
  for (DiskSettings& disk : wanted.bridge.disks) disk.access = access_;
  keep_present_volumes(wanted, changes);
  if (host_ == nullptr && !wanted.local.volumes.empty()) {
    const std::string state_folder = find_state_folder(wanted.local, invocation_, sink_);
    CreatedFiles none;
    FARBLOCK_TRY(volumes_.open({}, state_folder, none));
    FARBLOCK_TRY(start_host(state_folder, {}));
  }
  // A volume comes before its disk, and goes after it.
  Result<VolumeSet::Additions> additions;
  if (host_ != nullptr) additions = volumes_.open_new(wanted.local, request);
  FARBLOCK_TRY(additions);
  if (Result<> added = add_new(wanted.bridge.disks); !added) {
    volumes_.undo(*additions);
    return added;
  }
  commit(wanted.bridge.disks, changes);
  if (host_ != nullptr) volumes_.commit(wanted.local, *additions, request.stop, changes);
  local_ = std::move(wanted.local.volumes);
  return {};
}

// A client must never find another volume behind its socket, so such a disk stays as it is.
void DiskSet::keep_present_volumes(BridgeSettings& wanted, Changes& changes) const {
  std::vector<VolumeSettings> volumes;
  for (DiskSettings& disk : wanted.bridge.disks) {
    const VolumeSettings* volume = find_volume(wanted.local.volumes, disk.socket);
    if (const DiskSettings* const old = find_disk(disks_, disk.socket)) {
      const VolumeSettings* const present = find_volume(local_, disk.socket);
      if (present != nullptr && volume != nullptr && is_same_storage(present->spec, volume->spec)) {
        disk.addresses = old->addresses;  // That of a RAM volume has its size.
      } else if (present != nullptr || volume != nullptr ||
                 !may_be_same_remote_volume(*old, disk)) {
        changes.needing_restart.push_back(fmt::format(
            "the volume or transport of disk {} (or remove it, reload, and add it again)",
            disk.socket));
        disk = *old;
        volume = present;
      }
    }
    if (volume != nullptr) volumes.push_back(*volume);
  }
  wanted.local.volumes = std::move(volumes);
}

Result<> DiskSet::add_new(const Disks& wanted) {
  std::vector<std::string> added;
  for (const DiskSettings& disk : wanted) {
    if (find_disk(disks_, disk.socket) != nullptr) continue;
    if (const Result<> one = bridge_->add_disk(disk); !one) {
      for (const std::string& socket : added)
        static_cast<void>(bridge_->remove_disk(socket, kRemoveDiskWithin));
      return fail(one.error(), "disk {}", disk.socket);
    }
    added.push_back(disk.socket);
  }
  return {};
}

void DiskSet::commit(const Disks& wanted, Changes& changes) {
  Disks running;
  for (const DiskSettings& disk : wanted) {
    if (find_disk(disks_, disk.socket) != nullptr) continue;
    log_disk(disk, sink_);
    changes.note("added disk " + disk.socket);
    running.push_back(disk);
  }
  for (const DiskSettings& old : disks_) {
    const DiskSettings* const disk = find_disk(wanted, old.socket);
    if (disk == nullptr) {
      // The disk is removed even if it did not stop cleanly.
      const Result<> stopped = bridge_->remove_disk(old.socket, kRemoveDiskWithin);
      if (!stopped) changes.failures.push_back(stopped.error().message);
      changes.note("removed disk " + old.socket);
    } else if (*disk == old) {
      running.push_back(old);
    } else {
      const Result<> changed = bridge_->change_disk(*disk);
      changes.note(describe_change(old, *disk), changed);
      running.push_back(changed ? *disk : old);
    }
  }
  disks_ = std::move(running);
}

Result<> DiskSet::stop(Duration limit) {
  volumes_.stop_retrying();
  // The disks finish their requests first, which a limit could draw out for minutes.
  if (local::Host* const host = host_) {
    for (const VolumeSettings& volume : local_) host->set_limits(volume.name, {});
  }
  return bridge_->stop(limit);
}

BridgeStatus DiskSet::status() const {
  BridgeStatus status{bridge_->status()};
  for (exports::VolumeStatus& volume : volumes_.status().volumes) {
    const auto disk = std::ranges::find(status.disks, volume.name, &bridge::DiskStatus::socket);
    if (disk == status.disks.end()) continue;
    // The disk itself learns of these only through a client's session, if at all.
    if (volume.size_bytes != 0) disk->size_bytes = volume.size_bytes;
    if (volume.state == "failed" && disk->error.empty()) {
      disk->state = bridge::DiskState::kFailed;
      disk->error = volume.cause;
    }
    status.volumes.emplace(disk->socket, std::move(volume));
  }
  return status;
}

Result<std::uint64_t> DiskSet::resize(const std::string& socket, std::uint64_t size_bytes,
                                      const std::stop_token& stop) {
  local::Host* const host = host_;
  if (host == nullptr) return fail(Errc::kNotFound, "disk {} is not local", socket);
  for (const TimePoint deadline = os::now() + kResizeWithin;;) {
    const TimePoint turn_ends = os::now() + kResizeTurn;
    auto grown = host->resize_volume(socket, size_bytes, kResizeTurn);
    if (grown || grown.error().code != Errc::kTimedOut || os::now() < turn_ends) return grown;
    if (stop.stop_requested() || turn_ends >= deadline) {
      return fail(Errc::kTimedOut, "its storage does not answer; it may still grow later");
    }
  }
}

}  // namespace farblock::service
