#include "service/daemon/nvme_announcer.h"

#include "os/error.h"
#include "protocol/nvme/names.h"

namespace farblock::service {
namespace {

constexpr std::uint32_t kCommonPageBytes = 4096;

}  // namespace

NvmeAnnouncer::NvmeAnnouncer(target::Target& target, bool has_keys, LogCallback sink)
    : target_(target), sink_(std::move(sink)), status_{.needs_secrets = has_keys} {
  for (const std::string& text : target_.addresses()) {
    if (const auto address = target::nvmf::Address::parse(text)) {
      status_.addresses.push_back(*address);
    }
  }
  if (status_.addresses.empty()) return;
  for (const exports::VolumeStatus& volume : target_.status().volumes) {
    if (!volume.in_pool) note_added(volume.name, volume.block_size_bytes);
  }
}

Result<> NvmeAnnouncer::add_volume(target::NamedVolume volume) {
  FARBLOCK_TRY(target_.add_volume(volume));
  const std::lock_guard lock(mutex_);
  if (!volume.volume || status_.addresses.empty()) return {};
  note_added(volume.name, volume.volume->info().block_size_bytes);
  // It may have taken its NQN from a volume that had it by nqn=.
  const std::string taken = status_.nqns[volume.name];
  for (const auto& [other, nqn] : status_.nqns) {
    if (nqn == taken) announce_if_changed(other);
  }
  return {};
}

Result<> NvmeAnnouncer::remove_volume(const std::string& name, Duration timeout) {
  Result<> removed = target_.remove_volume(name, timeout);
  const std::lock_guard lock(mutex_);
  status_.nqns.erase(name);
  return removed;
}

Result<> NvmeAnnouncer::set_access(const target::AccessConfig& access) {
  FARBLOCK_TRY(target_.set_access(access));
  const std::lock_guard lock(mutex_);
  status_.needs_secrets = !access.keys.empty();
  for (const auto& [volume, nqn] : status_.nqns) announce_if_changed(volume);
  return {};
}

NvmeStatus NvmeAnnouncer::nvme_status(const target::Status& status) const {
  std::unique_lock lock(mutex_);
  NvmeStatus nvme = status_;
  lock.unlock();
  if (nvme.addresses.empty()) return nvme;
  for (const exports::VolumeStatus& volume : status.volumes) {
    if (volume.pool_id != 0) nvme.nqns[volume.name] = nvme::default_nqn(volume.pool_id);
  }
  return nvme;
}

void NvmeAnnouncer::note_added(const std::string& volume, std::uint32_t block_size_bytes) {
  announce_if_changed(volume);
  if (block_size_bytes <= kCommonPageBytes) return;
  log(sink_, LogLevel::kWarning,
      "volume {} has blocks of {} bytes, and Linux before 6.15 cannot use an NVMe disk whose "
      "blocks "
      "are larger than a page; for such hosts, set block-size=4096",
      volume, block_size_bytes);
}

void NvmeAnnouncer::announce_if_changed(const std::string& volume) {
  const std::string nqn = target_.nqn_of(volume);
  if (std::exchange(status_.nqns[volume], nqn) == nqn || nqn.empty()) return;
  for (const std::string& command : status_.offer_of(volume).connect_commands()) {
    log(sink_, LogLevel::kInfo, "NVMe hosts reach {} with{}: {}", volume,
        status_.needs_secrets ? " their secrets, from `farblock nvme-secrets`, added to" : "",
        command);
  }
}

}  // namespace farblock::service
