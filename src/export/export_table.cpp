#include "export/export_table.h"

#include "export/alias_file.h"
#include "export/on_demand/on_demand.h"
#include "os/error.h"
#include "volume/cluster_lock.h"

namespace farblock::exports {
namespace {

constexpr Duration kRetryClusterAfter = std::chrono::seconds(1);

}  // namespace

ExportTable::ExportTable(Effects& effects, LogCallback log)
    : effects_(effects), log_(std::move(log)), on_demand_(std::make_unique<OnDemand>(*this)) {}

ExportTable::~ExportTable() = default;

void ExportTable::announce(const std::string& name, std::string why_not_open) {
  on_demand_->hide(name);
  names_[name].why_not_open = std::move(why_not_open);
  ++revision_;
}

void ExportTable::add(const std::shared_ptr<ExportedVolume>& volume, TimePoint now) {
  on_demand_->hide(volume->name);
  names_[volume->name] = {&add_state(volume, now)};
  ++revision_;
}

ExportState& ExportTable::add_state(const std::shared_ptr<ExportedVolume>& volume, TimePoint now) {
  ExportState& state =
      states_.try_emplace(volume->id, volume, effects_.random_id(), boot, now).first->second;
  changed(state);
  return state;
}

void ExportTable::remove(const std::string& name, ReleaseCallback release) {
  const auto entry = names_.extract(name);
  ++revision_;
  on_demand_->reveal(name);
  if (entry.empty() || entry.mapped().state == nullptr) return;
  entry.mapped().state->release = std::move(release);
  changed(*entry.mapped().state);
}

Result<std::shared_ptr<ExportedVolume>> ExportTable::hold(
    const std::string& name, const std::shared_ptr<StorageWait>& wait) {
  if (!contains(name)) return fail(Errc::kNotFound, "there is no volume '{}'", printable(name));
  if (wait->error) return fail(*wait->error);
  if (!names_.contains(name)) {
    const auto opened = on_demand_->open(name, wait);
    FARBLOCK_TRY(opened);
    if (*opened == nullptr) return nullptr;
  }
  const auto state = find_open(name);
  FARBLOCK_TRY(state);
  ++(*state)->holds;
  return (*state)->exported;
}

void ExportTable::end_hold(std::uint64_t volume) { --touch(volume)->holds; }

bool ExportTable::is_held(std::uint64_t volume) const {
  const auto found = states_.find(volume);
  return found != states_.end() && found->second.holds != 0;
}

ExportState* ExportTable::touch(std::uint64_t volume) {
  const auto found = states_.find(volume);
  if (found == states_.end()) return nullptr;
  due_.add(volume);
  return &found->second;
}

void ExportTable::on_sync_failed(std::uint64_t volume) {
  if (ExportState* state = touch(volume)) state->record_flushes();
}

void ExportTable::on_saved(std::uint64_t volume, const Result<>& outcome) {
  ExportState& state = *touch(volume);
  state.saver.finish(outcome.has_value());
  if (outcome) return;
  state.save_error = outcome.error();
  log(log_, LogLevel::kError, "volume {}: {}", state.exported->name, outcome.error().message);
}

void ExportTable::on_grown(std::uint64_t volume) {
  const ExportState* state = touch(volume);
  if (state != nullptr) FARBLOCK_ASSERT(state->exported->update_size().has_value());
}

void ExportTable::on_lost(std::uint64_t volume, const std::string& why) {
  ExportState* state = touch(volume);
  if (state == nullptr) return;
  if (!state->lost) {
    log(log_, LogLevel::kWarning, "volume {} has to be reopened: {}", state->exported->name, why);
    state->retry_at = TimePoint::min();
  }
  state->lost = why;
  ++state->losses;
  state->locked = false;
}

std::vector<const ExportedVolume*> ExportTable::served() const {
  std::vector<const ExportedVolume*> all;
  for (const auto& [name, entry] : names_) {
    if (entry.state != nullptr) all.push_back(entry.state->exported.get());
  }
  return all;
}

SpaceMeters ExportTable::space_meters() const {
  SpaceMeters meters;
  for (const auto& [id, state] : states_) meters.push_back(state.exported->space);
  return meters;
}

std::vector<std::string> ExportTable::opening() const {
  std::vector<std::string> all;
  for (const auto& [name, entry] : names_) {
    if (entry.state == nullptr) all.push_back(name);
  }
  return all;
}

void ExportTable::set_acl(Acl next) {
  acl = std::move(next);
  ++revision_;
}

TimePoint ExportTable::next_deadline() const {
  return std::min(due_.next(), on_demand_->next_deadline());
}

bool ExportTable::idle() const { return active_.empty() && !on_demand_->is_closing_any(); }

ExportState* ExportTable::take_due(TimePoint now) {
  while (const auto id = due_.take(now)) {
    if (const auto found = states_.find(*id); found != states_.end()) return &found->second;
  }
  return nullptr;
}

void ExportTable::service(ExportState& state, TimePoint now) {
  // A guest that has detached may only have been saved, or have lost its bridge for a while.
  const bool had_guest = state.history.writer && state.history.writer->guest != 0;
  state.exported->volume->set_in_use(!state.sessions.empty() || state.claim.claimed() || had_guest);
  save(state, now);
  flush_for_absent_clients(state);
  service_cluster(state, now);
  confirm_aliases(state);
  if (state.on_demand) on_demand_->on_changed(state);
  const std::uint64_t id = state.exported->id;
  if (state.saver.saving() || state.flushes.flushing() || state.locked ||
      (state.busy && !state.lost)) {
    active_.insert(id);
    return;
  }
  active_.erase(id);
  if (!state.release || !state.sessions.empty() || state.busy || state.holds != 0) return;
  if (state.on_demand) on_demand_->on_released(state);
  state.release(std::move(state.exported));
  states_.erase(id);
}

void ExportTable::save(ExportState& state, TimePoint now) {
  const TimePoint due = state.saver.due(state.exported->failed_syncs());
  if (due == TimePoint::max()) return;
  if (now < due) return due_.add(state.exported->id, due);
  const VolumeState present = state.present();
  if (state.saver.begin(present, now)) effects_.save(*state.exported, present);
}

// Once their writes are durable, no restart of this machine has to fail their next flush.
void ExportTable::flush_for_absent_clients(ExportState& state) {
  if (!state.flushes.begin_flush(state.epoch())) return;
  effects_.flush(state.exported, [this, &state](Errc result) {
    state.flushes.end_flush(result, state.epoch());
    state.record_flushes();
    changed(state);
  });
}

void ExportTable::confirm_aliases(ExportState& state) {
  if (state.busy || state.confirmations.empty()) return;
  const auto confirm =
      [due = std::exchange(state.confirmations, {})](const ExportedVolume& exported) -> Result<> {
    for (const AliasUse& use : due) {
      FARBLOCK_TRY(confirm_alias(exported.state_folder, use, exported.volume->info().identity));
    }
    return {};
  };
  run_job(state, confirm, [this, &state](const Result<>& outcome) {
    if (outcome) return;
    log(log_, LogLevel::kError, "volume {}: {}", state.exported->name, outcome.error().message);
  });
}

void ExportTable::service_cluster(ExportState& state, TimePoint now) {
  if (state.busy || (!state.lost && !state.locked)) return;
  if (std::exchange(state.failed, false)) state.retry_at = now + kRetryClusterAfter;
  if (now < state.retry_at) return due_.add(state.exported->id, state.retry_at);
  state.retry_at = TimePoint::min();
  // A session stays until the last of its requests has ended.
  if (state.lost) {
    if (state.sessions.empty() && !stopping && !state.release) reopen(state);
  } else if (state.sessions.claimants().empty() && state.standby_of_claim() == nullptr) {
    drop_claim(state);
  }
}

void ExportTable::drop_claim(ExportState& state) {
  const auto drop = [released = !state.claim.claimed(),
                     note = state.history.note()](ExportedVolume& exported) {
    return exported.volume->cluster_lock()->drop_claim(released, note);
  };
  run_job(state, drop, [this, &state](const Result<>& outcome) {
    if (!state.locked) return;  // It was lost meanwhile.
    // Closing the volume releases the lock too.
    state.failed = state.locked = !outcome && !stopping && !state.release;
    if (outcome) return;
    log(log_, LogLevel::kWarning, "cannot give up the claim on volume {}: {}", state.exported->name,
        outcome.error().message);
  });
}

void ExportTable::reopen(ExportState& state) {
  const auto connect = [](ExportedVolume& exported) {
    return exported.volume->cluster_lock()->reopen();
  };
  run_job(state, connect, [this, &state, losses = state.losses](const Result<>& outcome) {
    const std::string& name = state.exported->name;
    if (!outcome) {
      const std::string& cause = outcome.error().message;
      state.failed = true;
      if (std::exchange(state.lost, cause) == cause) return;
      log(log_, LogLevel::kError, "cannot reopen volume {}: {}; trying again", name, cause);
    } else if (state.losses == losses) {
      state.lost.reset();
      log(log_, LogLevel::kInfo, "reopened volume {}", name);
      on_grown(state.exported->id);
    }
  });
}

}  // namespace farblock::exports
