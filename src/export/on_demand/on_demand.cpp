// The offers and the openings. on_demand_closing.cpp tends the open volumes and closes them.
#include "export/on_demand/on_demand.h"

#include <algorithm>

#include "os/error.h"

namespace farblock::exports {

Error writer_may_return(const std::string& volume, const std::string& holder) {
  return make_error(Errc::kBusy,
                    "volume {} is in use: its writer {} is not connected, but has not detached and "
                    "may come back; if it will not, add --force",
                    volume, printable(holder));
}

void OnDemand::set_offer(const std::string& name, Offer offer) {
  if (table_.names_.contains(name)) {
    hidden_.erase(name);
    if (offer) hidden_.emplace(name, std::move(offer));
    return;
  }
  const auto found = slots_.find(name);
  if (found == slots_.end()) return offers_.set(name, std::move(offer));
  due_.add(name);
  Slot& slot = found->second;
  slot.successor.reset();
  if (slot.state == nullptr) return offers_.set(name, std::move(offer));
  if (offer && offer->settings.id == slot.opened_as->settings.id) {
    slot.state->exported->limiter.set(offer->settings.limits);
    slot.state->rights_changed = true;
    table_.changed(*slot.state);
  } else if (is_used(slot) || holds_data(slot)) {
    slot.successor = std::move(offer);
    return;
  }
  offers_.set(name, std::move(offer));
}

void OnDemand::hide(const std::string& name) {
  Offer offer = offers_.find(name);
  if (!offer) return;
  offers_.set(name, nullptr);
  if (const auto found = slots_.find(name); found != slots_.end()) {
    Slot& slot = found->second;
    offer = std::exchange(slot.successor, std::nullopt).value_or(offer);
    if (slot.state != nullptr) close(name, slot);
    due_.add(name);
  }
  if (offer) hidden_[name] = std::move(offer);
}

void OnDemand::reveal(const std::string& name) {
  if (const auto hidden = hidden_.extract(name)) set_offer(name, hidden.mapped());
}

ExportState* OnDemand::state_of(const std::string& name) const {
  const auto found = slots_.find(name);
  return found == slots_.end() ? nullptr : found->second.state;
}

bool OnDemand::is_in_use(const std::string& name) const {
  const auto found = slots_.find(name);
  return found != slots_.end() && found->second.state != nullptr && is_used(found->second);
}

VolumeStatus OnDemand::status_of(const ExportState& state, const Slot& slot) const {
  VolumeStatus status = state.status(table_.acl.has_keys);
  if (slot.carried) slot.carried->add_counts(status);
  return status;
}

VolumeStatus OnDemand::status(const volume::PoolEntry& entry) const {
  const auto found = slots_.find(entry.name);
  const Slot* const slot = found == slots_.end() ? nullptr : &found->second;
  VolumeStatus status;
  std::string trouble;
  if (slot != nullptr && slot->state != nullptr) {
    status = status_of(*slot->state, *slot);
    if (const auto damage = slot->state->exported->volume->damage()) trouble = damage->cause;
    if (!status.used_bytes) status.used_bytes = entry.used_bytes;
  } else {
    if (slot != nullptr && slot->carried) status = slot->carried->status();
    status.name = entry.name;
    status.state = slot != nullptr && slot->phase == Phase::kOpening ? "opening" : "serving";
    status.cause.clear();
    status.size_bytes = served_size_bytes(entry);
    status.block_size_bytes = entry.settings.block_size_bytes;
    status.read_only = entry.settings.read_only;
    status.shared = entry.settings.shared;
    status.limits = entry.settings.limits;
    status.used_bytes = entry.used_bytes;
    status.free_bytes.reset();
    status.is_open = false;
    trouble = entry.problem.empty() && slot != nullptr ? slot->failure : entry.problem;
  }
  if (!trouble.empty()) {
    status.state = "failed";
    status.cause = std::move(trouble);
  }
  status.in_pool = true;
  if (offers_.with_id(entry.settings.id) == &entry) status.pool_id = entry.settings.id;
  return status;
}

std::vector<std::shared_ptr<ExportedVolume>> OnDemand::open_volumes() const {
  std::vector<std::shared_ptr<ExportedVolume>> all;
  for (const auto& [name, slot] : slots_) {
    if (slot.state != nullptr) all.push_back(slot.state->exported);
  }
  return all;
}

void OnDemand::look_up(const std::string& name, const std::shared_ptr<StorageWait>& wait) {
  wait->pending = true;
  source_->look_up(name, [this, weak = std::weak_ptr(wait)](const Result<>& outcome) {
    if (!outcome) make_room_after(outcome.error());
    if (const auto waiting = weak.lock()) waiting->end(outcome);
  });
}

Result<ExportState*> OnDemand::open(const std::string& name,
                                    const std::shared_ptr<StorageWait>& wait) {
  const Offer offer = offers_.find(name);
  Slot& slot = slots_[name];
  due_.add(name);
  if (admits_clients(name, slot)) return slot.state;
  if (!offer->problem.empty()) {
    return fail(Errc::kRefused, "volume {} cannot be opened: {}", name, offer->problem);
  }
  slot.until_open.add(wait);
  return nullptr;
}

Result<> OnDemand::begin_withdrawal(const std::string& name, bool force,
                                    const std::shared_ptr<StorageWait>& wait) {
  if (!offers_.find(name)) {
    return fail(Errc::kNotFound, "the pool has no volume '{}'", printable(name));
  }
  Slot& slot = slots_[name];
  due_.add(name);
  if (slot.withdrawn) return fail(Errc::kBusy, "volume {} is being deleted already", name);
  if (const ExportState* state = slot.state) {
    for (const SessionStatus& session : state->sessions.status()) {
      if (!session.connection) continue;
      return fail(Errc::kBusy, "volume {} is in use by {} ({}); detach that client first", name,
                  holder_of(session.key, session.initiator), session.peer);
    }
    if (state->holds > (slot.flushing ? 1 : 0)) {
      return fail(Errc::kBusy, "volume {} is in use: it is being copied; wait for that to end",
                  name);
    }
    if (!force && holds_data(slot)) {
      return fail(Errc::kBusy,
                  "the file of volume {} is gone, and only the target has its data; save that with "
                  "`farblock copy`, or add --force",
                  name);
    }
    if (!force && state->cluster_lock() == nullptr && state->claim.claimed()) {
      return fail(writer_may_return(name, state->claim.holder()));
    }
  }
  const auto& absent = slot.state != nullptr ? slot.state->absent_writers : slot.absent_writers;
  if (!force && !absent.empty()) return fail(writer_may_return(name, *absent.begin()));
  slot.withdrawn = true;
  slot.until_closed.add(wait);
  return {};
}

void OnDemand::end_withdrawal(const std::string& name, bool is_deleted) {
  slots_.at(name).withdrawn = false;
  due_.add(name);
  if (is_deleted) set_offer(name, nullptr);
}

void OnDemand::advance(TimePoint now) {
  if (!started_at_ && !offers_.all().empty()) started_at_ = now;
  while (const auto name = due_.take(now)) {
    const auto found = slots_.find(*name);
    if (found == slots_.end()) continue;
    Slot& slot = found->second;
    if (slot.opened) finish_opening(*name, slot, now);
    if (slot.phase == Phase::kOpen) advance_open(*name, slot, now);
    if (admits_clients(*name, slot)) slot.until_open.end();
    if (slot.phase == Phase::kClosed) advance_closed(*name, slot);
  }
}

void OnDemand::advance_closed(const std::string& name, Slot& slot) {
  slot.until_closed.end();
  if (slot.withdrawn) return;
  const Offer offer = offers_.find(name);
  if (slot.opened_as && is_replaced(name, slot)) {
    slot.carried.reset();
    slot.absent_writers.clear();
    slot.failure.clear();
  }
  if (offer && offer->problem.empty() && !table_.stopping && slot.until_open.any()) {
    return start_opening(name, slot, offer);
  }
  // A stopping table evicts its clients, and these would only ask again.
  slot.until_open.end(table_.stopping ? fail(Errc::kRefused, "the target is stopping")
                                      : Result<>());
  if (!slot.carried && slot.failure.empty()) slots_.erase(name);
}

void OnDemand::start_opening(const std::string& name, Slot& slot, const Offer& offer) {
  slot.phase = Phase::kOpening;
  slot.opened_as = offer;
  openings_.run([this, name, offer, source = source_]() -> Effects::Completion {
    // The completion is copied, and the table's reference must be the only one.
    using Opened = Result<std::shared_ptr<ExportedVolume>>;
    return [this, name, opened = std::make_shared<Opened>(source->open(*offer))] {
      slots_.at(name).opened = std::move(*opened);
      due_.add(name);
    };
  });
}

void OnDemand::finish_opening(const std::string& name, Slot& slot, TimePoint now) {
  const auto opened = *std::exchange(slot.opened, std::nullopt);
  if (!opened) {
    slot.phase = Phase::kClosed;
    if (is_replaced(name, slot)) return;
    const std::string& cause = opened.error().message;
    slot.failed_at = now;
    if (std::exchange(slot.failure, cause) != cause) {
      log(table_.log_, LogLevel::kError, "cannot open volume {}: {}", name, cause);
    }
    make_room_after(opened.error());
    // Always kRefused, which a running client takes for a pause.
    return slot.until_open.end(fail(Errc::kRefused, "volume {} cannot be opened: {}", name, cause));
  }
  ExportState& state = table_.add_state(*opened, now);
  state.on_demand = true;
  // A host has had since then to come back for its claim.
  state.started_at = std::max(started_at_.value_or(now), slot.failed_at);
  if (slot.carried) slot.carried->restore(state);
  state.absent_writers = std::exchange(slot.absent_writers, {});
  if (const Offer offer = offers_.find(name)) {
    state.exported->limiter.set(offer->settings.limits);
  }
  source_->watch(**opened);
  slot.phase = Phase::kOpen;
  slot.state = &state;
  slot.failure.clear();
  log(table_.log_, LogLevel::kDebug, "opened volume {}, known as id={:016x}", name,
      state.info().identity);
}

}  // namespace farblock::exports
