// Opening volumes at the start, later, and at a reload.
#include "service/volume_set.h"

#include <algorithm>
#include <atomic>

#include "os/thread.h"

namespace farblock::service {
namespace {

using std::chrono::seconds;

/// How long volumes that are open wait for a cluster before they are served without it.
constexpr Duration kClusterGrace = seconds(5);
constexpr Duration kFirstRetry = seconds(1);
constexpr Duration kSlowestRetry = seconds(15);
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

/// A volume that the target serves, or whose name it keeps while a thread tries to open it.
class VolumeSet::Member {
 public:
  explicit Member(VolumeSettings settings) : settings_(std::move(settings)) {}
  ~Member() { stop_.request_stop(); }

  [[nodiscard]] const VolumeSettings& settings() const { return settings_; }
  [[nodiscard]] bool is_open() const { return open_; }

  /// `attempt` is under way, or has ended with `outcome`.
  void postpone(VolumeOpening attempt, std::optional<Opened> outcome) {
    open_ = false;
    attempt_ = std::move(attempt);
    outcome_ = std::move(outcome);
  }

  Result<> keep_trying(target::Target& target, const LogCallback& sink) {
    if (open_) return {};
    auto thread = os::start_thread("fb-retry", [this, &target, sink] { retry(target, sink); });
    FARBLOCK_TRY(thread);
    thread_ = std::move(*thread);
    return {};
  }

 private:
  void retry(target::Target& target, const LogCallback& sink) {
    std::string logged;
    for (Duration pause = kFirstRetry;; pause = std::min(2 * pause, kSlowestRetry)) {
      if (!outcome_) outcome_ = attempt_->take(TimePoint::max(), stop_.get_token());
      if (stop_.stop_requested()) return;
      const Result<> added = hand_over(*std::exchange(outcome_, std::nullopt), target, sink);
      if (added) return;
      const std::string& why = added.error().message;
      if (std::exchange(logged, why) != why) {
        log(sink, LogLevel::kError, "volume {} is not served, and will be tried again: {}",
            settings_.name, why);
        static_cast<void>(target.add_volume({.name = settings_.name, .why_not_open = why}));
      }
      // Its outcome is gone, so this is a sleep that a stop cuts short.
      static_cast<void>(attempt_->take(os::now() + pause, stop_.get_token()));
      if (stop_.stop_requested()) return;
      attempt_.emplace(settings_, sink);
    }
  }

  Result<> hand_over(const Opened& opened, target::Target& target, const LogCallback& sink) {
    FARBLOCK_TRY(opened);
    FARBLOCK_TRY(target.add_volume({settings_.name, *opened}));
    open_ = true;
    log_volume(settings_, **opened, sink);
    return {};
  }

  const VolumeSettings settings_;
  std::atomic<bool> open_ = true;
  std::optional<VolumeOpening> attempt_;
  std::optional<Opened> outcome_;
  std::stop_source stop_;
  std::jthread thread_;
};

VolumeSet::VolumeSet(LogCallback sink) : sink_(std::move(sink)) {}
VolumeSet::~VolumeSet() = default;

Result<std::vector<target::NamedVolume>> VolumeSet::open(const TargetSettings& settings) {
  access_ = settings.access;
  std::vector<VolumeOpening> attempts;
  for (const VolumeSettings& volume : settings.volumes) attempts.emplace_back(volume, sink_);
  // A lone volume keeps nothing else waiting.
  const TimePoint grace = attempts.size() == 1 ? TimePoint::max() : os::now() + kClusterGrace;

  std::vector<target::NamedVolume> volumes;
  for (VolumeOpening& attempt : attempts) {
    const VolumeSettings& volume = attempt.settings();
    std::optional<Opened> opened = attempt.take(is_remote(volume) ? grace : TimePoint::max());
    auto member = std::make_unique<Member>(volume);
    if (opened && *opened) {
      log_volume(volume, ***opened, sink_);
      volumes.push_back({volume.name, std::move(**opened)});
    } else if (opened && !may_pass(volume, opened->error())) {
      return cannot_open(volume, opened->error());
    } else {
      const char* const why = "its cluster has not answered yet";
      if (!opened) log(sink_, LogLevel::kWarning, "volume {}: {}", volume.name, why);
      volumes.push_back({.name = volume.name, .why_not_open = why});
      member->postpone(attempt, std::move(opened));
    }
    members_[volume.name] = std::move(member);
  }
  return volumes;
}

Result<> VolumeSet::attach(target::Target& target) {
  target_ = &target;
  for (const auto& [name, member] : members_) FARBLOCK_TRY(member->keep_trying(target, sink_));
  return {};
}

void VolumeSet::release() { members_.clear(); }

// An open volume stays as it is whatever its settings now say: reopening it would cut off its
// clients, and wipe one in RAM.
bool VolumeSet::keeps(const VolumeSettings& wanted) const {
  const auto found = members_.find(wanted.name);
  if (found == members_.end()) return false;
  return found->second->is_open() || found->second->settings().spec == wanted.spec;
}

Result<std::vector<target::NamedVolume>> VolumeSet::open_new(const TargetSettings& wanted,
                                                             const std::stop_token& stop) const {
  std::vector<VolumeOpening> attempts;
  for (const VolumeSettings& volume : wanted.volumes) {
    if (keeps(volume)) continue;
    for (const auto& [name, member] : members_) {
      const volume::Spec& spec = member->settings().spec;
      if (spec.kind != volume::Kind::kFile || spec.path != volume.spec.path) continue;
      if (volume.spec.kind != spec.kind || (spec.read_only && volume.spec.read_only)) continue;
      return fail(Errc::kBusy, "{} {}: {} is served as {}; remove that volume and reload first",
                  volume.place, volume.name, spec.path, name);
    }
  }
  for (const VolumeSettings& volume : wanted.volumes) {
    if (!keeps(volume)) attempts.emplace_back(volume, sink_);
  }

  const TimePoint deadline = os::now() + kReloadOpensWithin;
  std::vector<target::NamedVolume> volumes;
  Result<> all;
  for (VolumeOpening& attempt : attempts) {
    const Opened opened =
        attempt.take(deadline, stop).value_or(fail(Errc::kTimedOut, "it did not open in time"));
    if (opened) volumes.push_back({attempt.settings().name, *opened});
    if (!opened && all) all = cannot_open(attempt.settings(), opened.error());
  }
  if (all) return volumes;
  for (const VolumeOpening& attempt : attempts) attempt.undo();
  return fail(all.error());
}

void VolumeSet::remove_old(const TargetSettings& wanted, Changes& changes) {
  std::vector<std::string> names;
  for (const auto& [name, member] : members_) {
    const VolumeSettings* const volume = find_volume(wanted, name);
    if (volume == nullptr || !keeps(*volume)) {
      names.push_back(name);
    } else if (volume->spec != member->settings().spec) {
      changes.needing_restart.push_back(
          fmt::format("volume {} (or remove it, reload, and add it again)", name));
    }
  }
  for (const std::string& name : names) {
    members_.erase(name);
    changes.note("removed volume " + name, target_->remove_volume(name, kRemoveWithin));
  }
}

void VolumeSet::replace_access(const target::Access& wanted, Changes& changes) {
  if (const Result<> replaced = target_->set_access(wanted); !replaced) {
    changes.note("", replaced);
    return;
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
}

Result<Changes> VolumeSet::update(const TargetSettings& wanted, const std::stop_token& stop) {
  if (wanted.access.keys.empty() && !access_.keys.empty()) {
    return fail(Errc::kInvalidArgument,
                "no key is left, which would let everyone in; keep one, or restart the target");
  }
  auto opened = open_new(wanted, stop);
  FARBLOCK_TRY(opened);

  // In this order no volume is ever served without its own lists.
  Changes changes;
  remove_old(wanted, changes);
  replace_access(wanted.access, changes);
  for (const target::NamedVolume& named : *opened) {
    if (!access_.rights.contains(named.name) || members_.contains(named.name)) continue;
    const Result<> added = target_->add_volume(named);
    changes.note("added volume " + named.name, added);
    if (!added) continue;
    const VolumeSettings& volume = *find_volume(wanted, named.name);
    log_volume(volume, *named.volume, sink_);
    members_[named.name] = std::make_unique<Member>(volume);
  }
  return changes;
}

}  // namespace farblock::service
