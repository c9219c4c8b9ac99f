#include "service/daemon/volume_set.h"

#include <algorithm>

#include "block/limit_text.h"
#include "os/process/folders.h"
#include "os/text/lists.h"
#include "os/text/units.h"
#include "service/config/keys.h"

namespace farblock::service {
namespace {

using exports::Right;
using std::chrono::seconds;

/// How long the start waits for a volume that hangs, before it serves the others without it.
constexpr Duration kOpeningGrace = seconds(5);
/// The same if there is only one volume, since waiting then delays only the `ready` line.
constexpr Duration kLoneOpeningGrace = seconds(30);
constexpr Duration kReloadOpensWithin = seconds(45);
constexpr Duration kRemoveWithin = seconds(3);

bool is_remote(const VolumeSettings& volume) { return volume.spec.kind == volume::Kind::kRbd; }

bool is_transient(const VolumeSettings& volume, const Error& error) {
  return is_remote(volume) && (error.code == Errc::kTimedOut || error.code == Errc::kRefused ||
                               error.code == Errc::kDisconnected);
}

// Always kIo, because kInvalidArgument would report wrong usage for a problem of the storage.
Failure cannot_open(const VolumeSettings& volume, const Error& cause) {
  return fail(Errc::kIo, "volume {}: {}", volume.name, cause.message);
}

std::map<std::string_view, const VolumeSettings*> volumes_by_name(const ServedVolumes& settings) {
  std::map<std::string_view, const VolumeSettings*> volumes;
  for (const VolumeSettings& volume : settings.volumes) volumes[volume.name] = &volume;
  return volumes;
}

const exports::VolumeStatus* find_status(const target::Status& status, const std::string& name) {
  const auto at = std::ranges::lower_bound(status.volumes, name, {}, &exports::VolumeStatus::name);
  return at != status.volumes.end() && at->name == name ? &*at : nullptr;
}

target::NvmeAccess nvme_access_of(const target::AccessConfig& access, const std::string& volume) {
  const auto found = access.nvme.find(volume);
  return found == access.nvme.end() ? target::NvmeAccess() : found->second;
}

// Returns a test of whether `old` gives some key a right to a volume that `wanted` does not, or
// would show it to NVMe hosts in another way.
auto allows_more(const target::AccessConfig& old, const target::AccessConfig& wanted) {
  return [&old, &wanted, before = old.acl(), after = wanted.acl()](const std::string& volume) {
    if (nvme_access_of(old, volume) != nvme_access_of(wanted, volume)) return true;
    if (old.keys.empty()) return !wanted.keys.empty();
    return std::ranges::any_of(old.keys, [&](const NamedKey& named) {
      const bool stays = wanted.admits(named.key, named.name);
      return before.right_of(named.name, volume) >
             (stays ? after.right_of(named.name, volume) : Right::kNone);
    });
  };
}

// Compares names and not secrets, so that a key can still be rotated.
Right right_by_name(const target::AccessConfig& access, const std::string& key_name,
                    const std::string& volume) {
  const bool gets_in =
      access.keys.empty() || std::ranges::count(access.keys, key_name, &NamedKey::name) != 0;
  return gets_in ? access.acl().right_of(key_name, volume) : Right::kNone;
}

// Notes each key of `keys` that `others` does not have.
void note_keys(const char* verb, const std::vector<NamedKey>& keys,
               const target::AccessConfig& others, Changes& changes) {
  for (const NamedKey& named : keys) {
    if (others.admits(named.key, named.name)) continue;
    changes.note(fmt::format("{} key {}", verb, named.name));
  }
}

}  // namespace

std::string find_state_folder(const ServedVolumes& settings, const Invocation& invocation,
                              const LogCallback& sink, bool has_pool) {
  // The target records which volume an NQN has meant, and a RAM volume is a new one at each start.
  const auto persists = [](const VolumeSettings& volume) {
    return volume.spec.kind != volume::Kind::kRam || !volume.nvme.nqn.empty();
  };
  const bool may_get_more = has_pool || !invocation.config_file.empty();
  if (!may_get_more && std::ranges::none_of(settings.volumes, persists)) return "";
  auto folder = os::state_folder();
  if (!folder) {
    const std::string why = folder.error().message;
    folder = os::fallback_state_folder();
    log(sink, LogLevel::kWarning, "{}{}", why,
        folder ? "; until then the state is kept in /var/tmp, which the system may clean" : "");
  }
  if (!folder) {
    log(sink, LogLevel::kWarning, "volumes and their writers will be forgotten at a restart: {}",
        folder.error().message);
    return "";
  }
  log(sink, LogLevel::kInfo, "state folder: {}", *folder);
  return *folder;
}

Result<std::vector<target::NamedVolume>> VolumeSet::open(const ServedVolumes& settings,
                                                         std::string state_folder,
                                                         CreatedFiles& created, bool must_start) {
  access_ = settings.access;
  state_folder_ = std::move(state_folder);
  std::vector<OpenAttempt> attempts;
  for (const VolumeSettings& volume : settings.volumes)
    attempts.emplace_back(volume, state_folder_, sink_);
  auto opened = take_opened(attempts, settings, must_start);
  const TimePoint deadline = os::now() + kOpeningGrace;
  for (OpenAttempt& attempt : attempts) {
    if (!opened) attempt.abandon(deadline);
    if (auto file = attempt.created_file()) created.push_back(std::move(*file));
  }
  return opened;
}

Result<std::vector<target::NamedVolume>> VolumeSet::take_opened(std::vector<OpenAttempt>& attempts,
                                                                const ServedVolumes& settings,
                                                                bool must_start) {
  const bool is_alone = attempts.size() == 1 && !must_start;
  const TimePoint grace = os::now() + (is_alone ? kLoneOpeningGrace : kOpeningGrace);

  std::vector<target::NamedVolume> volumes;
  std::vector<Failure> failures;
  for (OpenAttempt& attempt : attempts) {
    const VolumeSettings& volume = attempt.settings();
    const auto was_served = [&] {
      return volume::was_served(volume.spec, {state_folder_, volume.name});
    };
    std::optional<OpenResult> opened = attempt.take(grace);
    // A volume that has never opened may be a mistake in the settings, which must fail the start.
    if (!opened && !must_start && !is_remote(volume) && !was_served())
      opened = attempt.take(TimePoint::max());
    if (opened && *opened) {
      add_open_slot(volume, **opened);
      volumes.push_back(to_serve(volume, std::move(**opened)));
      continue;
    }
    std::string why =
        is_remote(volume) ? "its cluster has not answered yet" : "its storage has not answered yet";
    if (!opened) log(sink_, LogLevel::kWarning, "volume {}: {}", volume.name, why);
    if (opened && !is_transient(volume, opened->error())) {
      if (opened->error().code == Errc::kBusy) FARBLOCK_TRY(check_files_differ(settings.volumes));
      failures.push_back(cannot_open(volume, opened->error()));
      if (!was_served()) return failures.back();
      if (!must_start && failures.size() == attempts.size()) return failures.front();
      why = without_keys(opened->error().message);
    }
    volumes.push_back({.name = volume.name, .why_not_open = why});
    set_slot(volume.name, std::make_unique<VolumeSlot>(attempt, std::move(opened)));
  }
  return volumes;
}

void VolumeSet::set_slot(const std::string& name, std::unique_ptr<VolumeSlot> slot) {
  // The old slot is destroyed after the lock is released, because that waits for its thread.
  const std::lock_guard lock(slots_mutex_);
  std::swap(slots_[name], slot);
  if (!slots_[name]) slots_.erase(name);
}

void VolumeSet::add_open_slot(const VolumeSettings& settings,
                              const std::shared_ptr<volume::Volume>& volume) {
  log_volume(settings, *volume, sink_);
  set_slot(settings.name, std::make_unique<VolumeSlot>(settings, volume));
}

target::Status VolumeSet::status() const {
  if (host_ == nullptr) return {};
  target::Status status = host().status();
  const std::lock_guard lock(slots_mutex_);
  for (exports::VolumeStatus& volume : status.volumes) {
    if (slots_.contains(volume.name)) slots_.at(volume.name)->mark_if_failed(volume);
  }
  return status;
}

Result<> VolumeSet::start_retrying(target::VolumeHost& host) {
  host_ = &host;
  for (const auto& [name, slot] : slots_) FARBLOCK_TRY(slot->start_retrying(host, sink_));
  return {};
}

void VolumeSet::stop_retrying() {
  while (!slots_.empty()) set_slot(std::string(slots_.begin()->first), nullptr);
}

// An open volume stays as it is whatever its settings now say: reopening it would cut off its
// clients, and wipe one in RAM.
bool VolumeSet::keeps(const VolumeSettings& wanted) const {
  const auto found = slots_.find(wanted.name);
  if (found == slots_.end()) return false;
  return found->second->is_open() || found->second->settings().spec == wanted.spec;
}

// Opening the file would fail on this process's own lock, with an error that blames another.
Result<> VolumeSet::refuse_served_files(const std::vector<const VolumeSettings*>& volumes,
                                        FileMatch match) const {
  std::multimap<std::string, const VolumeSettings*> served;
  for (const auto& [name, slot] : slots_) {
    const volume::Spec& spec = slot->settings().spec;
    if (spec.kind == volume::Kind::kFile)
      served.emplace(file_identity(spec.path, match), &slot->settings());
  }
  for (const VolumeSettings* volume : volumes) {
    if (volume->spec.kind != volume::Kind::kFile) continue;
    for (auto [at, end] = served.equal_range(file_identity(volume->spec.path, match)); at != end;
         ++at) {
      const VolumeSettings& other = *at->second;
      // A slot of the same name is not open, and the new volume replaces it.
      if (other.name == volume->name || (other.spec.read_only && volume->spec.read_only)) continue;
      return fail(Errc::kBusy, "{} {}: {} is served as {}; remove that volume and reload first",
                  volume->location, volume->name, other.spec.path, other.name);
    }
  }
  return {};
}

Failure VolumeSet::explain_open_failure(const VolumeSettings& volume, const Error& cause,
                                        const ServedVolumes& wanted) const {
  if (cause.code == Errc::kBusy) {
    if (volume.spec.kind == volume::Kind::kFile)
      FARBLOCK_TRY(refuse_served_files({&volume}, FileMatch::kByInode));
    FARBLOCK_TRY(check_files_differ(wanted.volumes));
  }
  return cannot_open(volume, cause);
}

// A mistyped name removes a volume too, and the data of these exists only in this process.
Result<> VolumeSet::refuse_loss(const ServedVolumes& wanted, const ReloadRequest& request) const {
  if (request.force) return {};
  const auto staying = volumes_by_name(wanted);
  std::vector<std::string> losses;
  for (const exports::VolumeStatus& volume : host().status().volumes) {
    const auto slot = slots_.find(volume.name);
    if (slot == slots_.end() || staying.contains(volume.name)) continue;
    const bool in_ram = slot->second->settings().spec.kind == volume::Kind::kRam;
    const bool was_written = volume.io.operations[block::index_of(block::Op::kWrite)] != 0;
    if (in_ram && (was_written || !volume.sessions.empty() || volume.claim)) {
      losses.push_back("RAM volume " + volume.name);
    } else if (const auto damage = slot->second->damage(); damage && damage->holds_data) {
      losses.push_back(fmt::format("volume {}, whose file is gone", volume.name));
    }
  }
  if (losses.empty()) return {};
  return fail(Errc::kBusy,
              "that would destroy the data of {}; put it back into the file, or run `farblock "
              "reload --force`",
              join(losses, " and of "));
}

// An open volume keeps its old storage, which a right meant for the new storage must not expose.
Result<> VolumeSet::refuse_new_rights(const VolumeSettings& volume,
                                      const target::AccessConfig& wanted) const {
  const volume::Spec& served = slots_.at(volume.name)->settings().spec;
  if (is_same_storage(served, volume.spec)) return {};
  for (const NamedKey& key : wanted.keys) {
    const Right right = wanted.acl().right_of(key.name, volume.name);
    if (right <= right_by_name(access_, key.name, volume.name)) continue;
    return fail(Errc::kBusy,
                "{} {}: it is still {}, which this would open to key {}; remove the volume and "
                "reload first",
                volume.location, volume.name, to_string(served), key.name);
  }
  if (volume.nvme != nvme_access_of(access_, volume.name)) {
    return fail(Errc::kBusy,
                "{} {}: it is still {}, which the new nqn or hosts would apply to; remove the "
                "volume and reload first",
                volume.location, volume.name, to_string(served));
  }
  return {};
}

// The host may still refuse a volume, for its state file or its memory. So each is added while
// the reload can be undone, unless the old access lists would admit someone whom the new do not.
Result<> VolumeSet::add_early(Additions& additions, const target::AccessConfig& wanted) {
  const auto is_too_open = allows_more(access_, wanted);
  for (PendingVolume& pending : additions) {
    const VolumeSettings& volume = pending.attempt.settings();
    if (slots_.contains(volume.name) || is_too_open(volume.name)) continue;
    const Result<> added = host().add_volume(to_serve(volume, pending.volume));
    if (!added) return cannot_open(volume, added.error());
    pending.added = true;
  }
  return {};
}

Result<VolumeSet::Additions> VolumeSet::open_new(const ServedVolumes& wanted,
                                                 const ReloadRequest& request) {
  if (wanted.access.keys.empty() && !access_.keys.empty()) {
    return fail(Errc::kInvalidArgument,
                "no key is left, which would let everyone in; keep one, or restart the target");
  }
  FARBLOCK_TRY(refuse_loss(wanted, request));
  // Decided once, since a volume that is being tried again may open at any moment.
  std::vector<const VolumeSettings*> to_open;
  for (const VolumeSettings& volume : wanted.volumes) {
    if (keeps(volume)) {
      FARBLOCK_TRY(refuse_new_rights(volume, wanted.access));
    } else {
      to_open.push_back(&volume);
    }
  }
  FARBLOCK_TRY(refuse_served_files(to_open, FileMatch::kByPath));
  FARBLOCK_TRY(check_conflicts(wanted.volumes));
  Additions additions;
  additions.reserve(to_open.size());
  for (const VolumeSettings* volume : to_open)
    additions.push_back({OpenAttempt(*volume, state_folder_, sink_)});
  const TimePoint deadline = os::now() + kReloadOpensWithin;
  Result<> all;
  for (PendingVolume& pending : additions) {
    const OpenResult opened = pending.attempt.take(deadline, request.stop)
                                  .value_or(fail(Errc::kTimedOut, "it did not open in time"));
    if (opened) pending.volume = *opened;
    if (!opened && all)
      all = explain_open_failure(pending.attempt.settings(), opened.error(), wanted);
  }
  // Again, since a client may have come meanwhile.
  if (all) all = refuse_loss(wanted, request);
  if (all) all = add_early(additions, wanted.access);
  if (all) return additions;
  undo(additions);
  return fail(all.error());
}

void VolumeSet::undo(Additions& additions) {
  for (PendingVolume& pending : additions) {
    const std::string& name = pending.attempt.settings().name;
    if (pending.added) static_cast<void>(host().remove_volume(name, kRemoveWithin));
    pending.volume.reset();
    if (const auto file = pending.attempt.created_file()) file->remove();
  }
}

void VolumeSet::remove_old(const ServedVolumes& wanted, const Additions& additions,
                           Changes& changes) {
  const target::Status status = host().status();
  auto kept = volumes_by_name(wanted);
  for (const PendingVolume& pending : additions) kept.erase(pending.attempt.settings().name);
  std::vector<std::string> names;
  for (const auto& [name, slot] : slots_) {
    if (const auto found = kept.find(name); found != kept.end()) {
      apply_limits(*found->second, status, changes);
      note_unapplied(*found->second, status, changes);
    } else {
      names.push_back(name);
    }
  }
  for (const std::string& name : names) {
    set_slot(name, nullptr);
    changes.note("removed volume " + name, host().remove_volume(name, kRemoveWithin));
  }
}

void VolumeSet::apply_limits(const VolumeSettings& wanted, const target::Status& status,
                             Changes& changes) const {
  const exports::VolumeStatus* const present = find_status(status, wanted.name);
  if (present == nullptr || present->state == "opening") return;
  if (present->limits == wanted.spec.limits) return;
  host().set_limits(wanted.name, wanted.spec.limits);
  changes.note(fmt::format("changed the limits of {} to {}", wanted.name,
                           block::to_text(wanted.spec.limits)));
}

void VolumeSet::note_unapplied(const VolumeSettings& wanted, const target::Status& status,
                               Changes& changes) const {
  const VolumeSlot& slot = *slots_.at(wanted.name);
  const auto damage = slot.damage();
  if (damage && !damage->holds_data) return;  // It is reopened with the new settings.
  volume::Spec served = slot.settings().spec;
  served.limits = wanted.spec.limits;
  const exports::VolumeStatus* const present = find_status(status, wanted.name);
  const std::optional<std::uint64_t> size_bytes = wanted.spec.size_bytes;
  if (is_same_storage(served, wanted.spec) && present != nullptr &&
      size_bytes != served.size_bytes) {
    const bool is_file = served.kind == volume::Kind::kFile;
    if (size_bytes && *size_bytes > present->size_bytes) {
      changes.advice.push_back(
          fmt::format("volume {0} keeps its {1}: to grow it, run `farblock resize {2}{0} {3}`",
                      wanted.name, format_size(present->size_bytes), address_prefix_, *size_bytes));
    } else if (is_file && size_bytes && *size_bytes < present->size_bytes) {
      changes.advice.push_back(fmt::format("volume {} keeps its {}: a file is never shortened",
                                           wanted.name, format_size(present->size_bytes)));
    }
    // A restart gives only a RAM volume another size, and wipes it.
    if (is_file || size_bytes >= present->size_bytes) served.size_bytes = size_bytes;
  }
  if (served.read_only && !wanted.spec.read_only) {
    changes.advice.push_back(
        fmt::format("volume {} stays read-only until it is opened again", wanted.name));
  }
  if (damage || served != wanted.spec) {
    changes.needing_restart.push_back(
        fmt::format("volume {} (or remove it, reload, and add it again)", wanted.name));
  }
}

// The volume must be closed first to release its locks, so this cannot be undone.
void VolumeSet::reopen_if_damaged(const VolumeSettings& volume, const std::stop_token& stop,
                                  Changes& changes) {
  const auto found = slots_.find(volume.name);
  const auto damage = found == slots_.end() ? std::nullopt : found->second->damage();
  if (!damage || damage->holds_data) return;
  set_slot(volume.name, nullptr);
  // Its last flush fails, for a cause that is already in the log.
  static_cast<void>(host().remove_volume(volume.name, kRemoveWithin));
  static_cast<void>(host().add_volume({.name = volume.name, .why_not_open = damage->cause}));
  OpenAttempt attempt(volume, state_folder_, sink_);
  std::optional<OpenResult> opened = attempt.take(os::now() + kOpeningGrace, stop);
  Result<> added = fail(Errc::kTimedOut, "it did not open in time");
  if (opened)
    added = *opened ? host().add_volume(to_serve(volume, **opened)) : fail(opened->error());
  if (added) {
    changes.note("reopened volume " + volume.name);
    return add_open_slot(volume, **opened);
  }
  changes.failures.push_back(cannot_open(volume, added.error()).value().message);
  auto slot = std::make_unique<VolumeSlot>(attempt, std::move(opened));
  if (const Result<> trying = slot->start_retrying(host(), sink_); !trying)
    changes.failures.push_back(trying.error().message);
  set_slot(volume.name, std::move(slot));
}

bool VolumeSet::replace_access(const target::AccessConfig& wanted, const SetAccess& set_access,
                               Changes& changes) {
  if (const Result<> replaced = set_access(wanted); !replaced) {
    changes.failures.push_back(replaced.error().message);
    return false;
  }
  note_keys("added", wanted.keys, access_, changes);
  note_keys("removed", access_.keys, wanted, changes);
  for (const auto& [name, rights] : wanted.rights) {
    const auto old = access_.rights.find(name);
    if (old == access_.rights.end()) continue;
    const target::NvmeAccess before = nvme_access_of(access_, name);
    const target::NvmeAccess after = nvme_access_of(wanted, name);
    if (old->second.readers != rights.readers || old->second.writers != rights.writers ||
        before.hosts != after.hosts) {
      changes.note("changed who may use " + name);
    }
    if (before.nqn != after.nqn) changes.note("changed the NQN of " + name);
  }
  access_ = wanted;
  return true;
}

void VolumeSet::commit(const ServedVolumes& wanted, const Additions& additions,
                       const std::stop_token& stop, Changes& changes, const SetAccess& set_access) {
  // In this order nobody gets a right that neither the old settings nor the new give.
  remove_old(wanted, additions, changes);
  const bool access_replaced = !set_access || replace_access(wanted.access, set_access, changes);
  for (const PendingVolume& pending : additions) {
    const VolumeSettings& volume = pending.attempt.settings();
    if (!pending.added && !access_replaced) continue;
    const Result<> added =
        pending.added ? Result<>() : host().add_volume(to_serve(volume, pending.volume));
    changes.note("added volume " + volume.name, added);
    if (added) add_open_slot(volume, pending.volume);
  }
  if (!access_replaced) return;
  for (const auto& volume : wanted.volumes) reopen_if_damaged(volume, stop, changes);
}

}  // namespace farblock::service
