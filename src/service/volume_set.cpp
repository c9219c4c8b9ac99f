// Opening volumes at the start, later, and at a reload.
#include "service/volume_set.h"

#include <algorithm>
#include <tuple>

namespace farblock::service {
namespace {

using std::chrono::seconds;
using target::Right;

/// How long volumes that are open wait for a cluster before they are served without it.
constexpr Duration kClusterGrace = seconds(5);
/// For a lone volume, which keeps only the `ready` line waiting.
constexpr Duration kLoneClusterGrace = seconds(30);
constexpr Duration kReloadOpensWithin = seconds(45);
constexpr Duration kRemoveWithin = seconds(3);

bool is_remote(const VolumeSettings& volume) { return volume.spec.kind == volume::Kind::kRbd; }

bool may_pass(const VolumeSettings& volume, const Error& error) {
  return is_remote(volume) && (error.code == Errc::kTimedOut || error.code == Errc::kRefused ||
                               error.code == Errc::kDisconnected);
}

// Whatever the cause, it lies in the storage and not in the settings' form.
Failure cannot_open(const VolumeSettings& volume, const Error& cause) {
  return fail(Errc::kIo, "volume {}: {}", volume.name, cause.message);
}

const VolumeSettings* find_volume(const TargetSettings& settings, const std::string& name) {
  const auto found = std::ranges::find(settings.volumes, name, &VolumeSettings::name);
  return found == settings.volumes.end() ? nullptr : &*found;
}

bool allows_more(const target::Access& old, const target::Access& wanted,
                 const std::string& volume) {
  if (old.keys.empty()) return !wanted.keys.empty();
  return std::ranges::any_of(old.keys, [&](const NamedKey& named) {
    const bool stays = wanted.admits(named.key, named.name);
    return old.right_of(named.name, volume) >
           (stays ? wanted.right_of(named.name, volume) : Right::kNone);
  });
}

bool is_same_storage(const volume::Spec& one, const volume::Spec& other) {
  const auto place = [](const volume::Spec& spec) {
    const volume::RbdSpec& rbd = spec.rbd;
    return std::tie(spec.kind, spec.path, rbd.conf, rbd.pool, rbd.name_space, rbd.image,
                    rbd.snapshot);
  };
  return place(one) == place(other);
}

// By name, so that a key can still be rotated.
Right right_by_name(const target::Access& access, const std::string& key_name,
                    const std::string& volume) {
  const bool gets_in =
      access.keys.empty() ||
      std::ranges::find(access.keys, key_name, &NamedKey::name) != access.keys.end();
  return gets_in ? access.right_of(key_name, volume) : Right::kNone;
}

// Notes each key of `keys` that `others` does not have.
void note_keys(const char* verb, const std::vector<NamedKey>& keys, const target::Access& others,
               Changes& changes) {
  for (const NamedKey& named : keys) {
    if (!others.admits(named.key, named.name)) {
      changes.note(fmt::format("{} key {}", verb, named.name));
    }
  }
}

}  // namespace

Result<std::vector<target::NamedVolume>> VolumeSet::open(const TargetSettings& settings) {
  access_ = settings.access;
  std::vector<VolumeOpening> attempts;
  for (const VolumeSettings& volume : settings.volumes) attempts.emplace_back(volume, sink_);
  const TimePoint grace = os::now() + (attempts.size() == 1 ? kLoneClusterGrace : kClusterGrace);

  std::vector<target::NamedVolume> volumes;
  for (VolumeOpening& attempt : attempts) {
    const VolumeSettings& volume = attempt.settings();
    std::optional<Opened> opened = attempt.take(is_remote(volume) ? grace : TimePoint::max());
    auto slot = std::make_unique<VolumeSlot>(volume);
    if (opened && *opened) {
      log_volume(volume, ***opened, sink_);
      volumes.push_back({volume.name, std::move(**opened)});
    } else if (opened && !may_pass(volume, opened->error())) {
      return cannot_open(volume, opened->error());
    } else {
      const char* const why = "its cluster has not answered yet";
      if (!opened) log(sink_, LogLevel::kWarning, "volume {}: {}", volume.name, why);
      volumes.push_back({.name = volume.name, .why_not_open = why});
      slot->postpone(attempt, std::move(opened));
    }
    slots_[volume.name] = std::move(slot);
  }
  return volumes;
}

Result<> VolumeSet::attach(target::Target& target) {
  target_ = &target;
  for (const auto& [name, slot] : slots_) FARBLOCK_TRY(slot->keep_trying(target, sink_));
  return {};
}

void VolumeSet::release() { slots_.clear(); }

// An open volume stays as it is whatever its settings now say: reopening it would cut off its
// clients, and wipe one in RAM.
bool VolumeSet::keeps(const VolumeSettings& wanted) const {
  const auto found = slots_.find(wanted.name);
  if (found == slots_.end()) return false;
  return found->second->is_open() || found->second->settings().spec == wanted.spec;
}

// Our own lock would refuse it, and blame another process.
Result<> VolumeSet::refuse_served_file(const VolumeSettings& volume) const {
  if (volume.spec.kind != volume::Kind::kFile) return {};
  for (const auto& [name, slot] : slots_) {
    const volume::Spec& spec = slot->settings().spec;
    if (spec.kind != volume::Kind::kFile || spec.path != volume.spec.path) continue;
    if (spec.read_only && volume.spec.read_only) continue;
    return fail(Errc::kBusy, "{} {}: {} is served as {}; remove that volume and reload first",
                volume.place, volume.name, spec.path, name);
  }
  return {};
}

// The volume would keep its storage, and a right that is meant for the new one would open the old.
Result<> VolumeSet::refuse_handover(const VolumeSettings& volume,
                                    const target::Access& wanted) const {
  const volume::Spec& served = slots_.at(volume.name)->settings().spec;
  if (is_same_storage(served, volume.spec)) return {};
  for (const NamedKey& key : wanted.keys) {
    if (wanted.right_of(key.name, volume.name) <= right_by_name(access_, key.name, volume.name)) {
      continue;
    }
    return fail(Errc::kBusy,
                "{} {}: it is still {}, which this would open to key {}; remove the volume and "
                "reload first",
                volume.place, volume.name, to_string(served), key.name);
  }
  return {};
}

// The target may yet refuse a volume, for its state file or its memory. So each is added while all
// can still be taken back, unless the old keys and lists would let in someone whom the new do not.
Result<> VolumeSet::add_early(std::vector<Arrival>& arrivals, const target::Access& wanted) {
  for (Arrival& arrival : arrivals) {
    const VolumeSettings& volume = arrival.attempt.settings();
    if (slots_.contains(volume.name) || allows_more(access_, wanted, volume.name)) continue;
    const Result<> added = target_->add_volume({volume.name, arrival.volume});
    if (!added) return cannot_open(volume, added.error());
    arrival.added = true;
  }
  return {};
}

Result<std::vector<VolumeSet::Arrival>> VolumeSet::bring_new(const TargetSettings& wanted,
                                                             const std::stop_token& stop) {
  // Decided once, since a volume that is being tried again may open at any moment.
  std::vector<const VolumeSettings*> coming;
  for (const VolumeSettings& volume : wanted.volumes) {
    const bool kept = keeps(volume);
    FARBLOCK_TRY(kept ? refuse_handover(volume, wanted.access) : refuse_served_file(volume));
    if (!kept) coming.push_back(&volume);
  }
  std::vector<Arrival> arrivals;
  arrivals.reserve(coming.size());
  for (const VolumeSettings* volume : coming) arrivals.push_back({VolumeOpening(*volume, sink_)});
  const TimePoint deadline = os::now() + kReloadOpensWithin;
  Result<> all;
  for (Arrival& arrival : arrivals) {
    const Opened opened = arrival.attempt.take(deadline, stop)
                              .value_or(fail(Errc::kTimedOut, "it did not open in time"));
    if (opened) arrival.volume = *opened;
    if (!opened && all) all = cannot_open(arrival.attempt.settings(), opened.error());
  }
  if (all) all = add_early(arrivals, wanted.access);
  if (all) return arrivals;
  for (const Arrival& arrival : arrivals) {
    const std::string& name = arrival.attempt.settings().name;
    if (arrival.added) static_cast<void>(target_->remove_volume(name, kRemoveWithin));
    arrival.attempt.undo();
  }
  return fail(all.error());
}

void VolumeSet::remove_old(const TargetSettings& wanted, const std::vector<Arrival>& arrivals,
                           Changes& changes) {
  std::vector<std::string> names;
  for (const auto& [name, slot] : slots_) {
    const VolumeSettings* const volume = find_volume(wanted, name);
    const auto replaces = [volume](const Arrival& arrival) {
      return arrival.attempt.settings().name == volume->name;
    };
    if (volume == nullptr || std::ranges::any_of(arrivals, replaces)) {
      names.push_back(name);
    } else if (volume->spec != slot->settings().spec) {
      changes.needing_restart.push_back(
          fmt::format("volume {} (or remove it, reload, and add it again)", name));
    }
  }
  for (const std::string& name : names) {
    slots_.erase(name);
    changes.note("removed volume " + name, target_->remove_volume(name, kRemoveWithin));
  }
}

bool VolumeSet::replace_access(const target::Access& wanted, Changes& changes) {
  if (const Result<> replaced = target_->set_access(wanted); !replaced) {
    changes.failures.push_back(replaced.error().message);
    return false;
  }
  note_keys("added", wanted.keys, access_, changes);
  note_keys("removed", access_.keys, wanted, changes);
  for (const auto& [name, rights] : wanted.rights) {
    const auto old = access_.rights.find(name);
    if (old == access_.rights.end()) continue;
    if (old->second.readers != rights.readers || old->second.writers != rights.writers) {
      changes.note("changed who may use " + name);
    }
  }
  access_ = wanted;
  return true;
}

Result<Changes> VolumeSet::update(const TargetSettings& wanted, const std::stop_token& stop) {
  if (wanted.access.keys.empty() && !access_.keys.empty()) {
    return fail(Errc::kInvalidArgument,
                "no key is left, which would let everyone in; keep one, or restart the target");
  }
  const auto arrivals = bring_new(wanted, stop);
  FARBLOCK_TRY(arrivals);

  // In this order nobody gets a right that neither the old settings nor the new give.
  Changes changes;
  remove_old(wanted, *arrivals, changes);
  const bool guarded = replace_access(wanted.access, changes);
  for (const Arrival& arrival : *arrivals) {
    const VolumeSettings& volume = arrival.attempt.settings();
    if (!arrival.added && !guarded) continue;
    const Result<> added =
        arrival.added ? Result<>() : target_->add_volume({volume.name, arrival.volume});
    changes.note("added volume " + volume.name, added);
    if (!added) continue;
    log_volume(volume, *arrival.volume, sink_);
    slots_[volume.name] = std::make_unique<VolumeSlot>(volume);
  }
  return changes;
}

}  // namespace farblock::service
