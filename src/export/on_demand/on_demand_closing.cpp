// The part of OnDemand that tends the open volumes and closes them.
#include "export/on_demand/on_demand.h"
#include "os/error.h"

namespace farblock::exports {
namespace {

// Whether the next opening would find all of the volume's claim and history.
bool is_recorded(const ExportState& state) {
  if (!state.has_cache()) return true;
  if (!state.exported->state_file) return state.present() == VolumeState{};
  return !state.saver.saving() && state.saver.durable() == state.present();
}

bool opens_alike(const volume::PoolSettings& one, const volume::PoolSettings& other) {
  return one.block_size_bytes == other.block_size_bytes && one.read_only == other.read_only &&
         one.shared == other.shared && one.direct == other.direct;
}

}  // namespace

bool OnDemand::is_used(const Slot& slot) {
  const ExportState& state = *slot.state;
  return !state.clients.empty() || !state.sessions.empty() || state.holds > (slot.flushing ? 1 : 0);
}

// A file that is deleted while nobody uses it is as if it had been closed already.
bool OnDemand::holds_data(const Slot& slot) {
  if (slot.holds_data || !slot.had_session) return slot.holds_data;
  const auto damage = slot.state->exported->volume->damage();
  return damage && damage->holds_data;
}

bool OnDemand::is_replaced(const std::string& name, const Slot& slot) const {
  const Offer offer = offers_.find(name);
  return !offer || offer->settings.id != slot.opened_as->settings.id;
}

// Whether opening it again would give something else. Not for a volume that is replaced.
bool OnDemand::is_outdated(const std::string& name, const Slot& slot) const {
  const Offer offer = offers_.find(name);
  const ExportedVolume& exported = *slot.state->exported;
  const bool is_resized = offer->size_bytes != slot.opened_as->size_bytes &&
                          served_size_bytes(*offer) != exported.size().size_bytes;
  return is_resized || !offer->problem.empty() ||
         !opens_alike(offer->settings, slot.opened_as->settings) ||
         exported.volume->damage().has_value();
}

// Not while it is about to be closed.
bool OnDemand::admits_clients(const std::string& name, const Slot& slot) const {
  if (slot.state == nullptr || slot.withdrawn || is_replaced(name, slot)) return false;
  if (is_used(slot) || holds_data(slot)) return true;
  if (slot.successor) return false;
  const ExportState& state = *slot.state;
  const bool can_close = is_recorded(state) || state.saver.is_pending(state.present());
  return !can_close || !is_outdated(name, slot);
}

void OnDemand::advance_open(const std::string& name, Slot& slot, TimePoint now) {
  ExportState& state = *slot.state;
  slot.holds_data = holds_data(slot);
  slot.had_session = !state.sessions.empty();
  const bool is_needed = !slot.withdrawn && (is_used(slot) || slot.holds_data);
  if (!is_needed && slot.successor) offers_.set(name, *std::exchange(slot.successor, std::nullopt));
  if (slot.withdrawn || is_replaced(name, slot)) return close(name, slot);
  if (is_needed || table_.stopping) return end_idleness(name, slot);
  if (is_recorded(state) && is_outdated(name, slot)) return close(name, slot);
  // Those who have waited for it get their turn first, or it could be closed and opened for ever.
  if (slot.until_open.any()) {
    // Otherwise they wait for a save, whose end makes it due again.
    if (admits_clients(name, slot)) due_.add(name, now + Duration(1));
    return;
  }
  advance_idle(name, slot, now);
}

void OnDemand::advance_idle(const std::string& name, Slot& slot, TimePoint now) {
  if (!slot.idle_since) {
    slot.idle_since = now;
    idle_.emplace(now, name);
    if (idle_.size() > kMaxIdle) hurry_oldest();
  }
  const TimePoint due = *slot.idle_since + close_after_;
  if (now < due && !slot.hurried) return due_.add(name, due);
  // The end of each of these makes it due again.
  ExportState& state = *slot.state;
  if (slot.flushing || state.busy || state.flushes.flushing() || !is_recorded(state)) return;
  // This flush may take long. It stays open meanwhile, so that a new client need not wait.
  const std::uint64_t changes = state.exported->counts().changes_begun;
  if (state.has_cache() && changes != slot.flushed_changes) return start_flush(name, slot, changes);
  // Without a stamp, the state file would not show that another target has let these write.
  const bool needs_stamp =
      state.exported->state_file && (state.info().shared || state.claim.claimed());
  if (needs_stamp && state.stamp(table_.effects_)) return table_.changed(state);
  close(name, slot);
}

void OnDemand::end_idleness(const std::string& name, Slot& slot) {
  if (slot.idle_since) idle_.erase({*slot.idle_since, name});
  slot.idle_since.reset();
  slot.hurried = false;
}

void OnDemand::hurry_oldest() {
  const std::string name = idle_.extract(idle_.begin()).value().second;
  slots_.at(name).hurried = true;
  due_.add(name);
}

// The client's next try may succeed with the descriptors of the idle volumes.
void OnDemand::make_room_after(const Error& failure) {
  while (failure.code == Errc::kNoResources && !idle_.empty()) hurry_oldest();
}

void OnDemand::start_flush(const std::string& name, Slot& slot, std::uint64_t changes) {
  ExportState& state = *slot.state;
  slot.flushing = true;
  ++state.holds;
  const auto done = [this, name, &slot, &state, changes](const Result<>& outcome) {
    slot.flushing = false;
    --state.holds;
    table_.changed(state);
    if (!outcome && outcome.error().code == Errc::kNoResources) {
      return end_idleness(name, slot);  // It has not begun, and is tried again later.
    }
    slot.flushed_changes = changes;
    if (outcome) return;
    // The count of failed syncs tells the writers, and the volume stays open until that is saved.
    state.record_flushes();
    log(table_.log_, LogLevel::kError, "{}", outcome.error().message);
  };
  closings_.run([done, source = source_, exported = state.exported]() -> Effects::Completion {
    return [done, outcome = source->flush(exported)] { done(outcome); };
  });
}

void OnDemand::close(const std::string& name, Slot& slot) {
  end_idleness(name, slot);
  ExportState& state = *std::exchange(slot.state, nullptr);
  slot.phase = Phase::kClosing;
  slot.absent_writers = state.absent_writers;
  slot.had_session = slot.holds_data = false;
  ++closing_;
  state.release = [this, name](std::shared_ptr<ExportedVolume> released) {
    closings_.run([this, name, source = source_, exported = std::move(released)] {
      // Only after a flush does a file's record say that it was closed in order. The state file
      // has a failure, for the next opening.
      static_cast<void>(source->flush(exported));
      const bool is_local = exported->volume->cluster_lock() == nullptr;
      const auto used_bytes = is_local ? exported->volume->used_bytes() : std::nullopt;
      return Effects::Completion([this, name, size_bytes = exported->size().size_bytes,
                                  used_bytes] { finish_closing(name, size_bytes, used_bytes); });
    });
  };
  table_.changed(state);
}

void OnDemand::on_released(const ExportState& state) {
  Slot& slot = slots_.at(state.exported->name);
  slot.carried = std::make_unique<CarriedState>(state, status_of(state, slot));
}

void OnDemand::finish_closing(const std::string& name, std::uint64_t size_bytes,
                              std::optional<std::uint64_t> used_bytes) {
  Slot& slot = slots_.at(name);
  slot.phase = Phase::kClosed;
  slot.flushed_changes = 0;
  --closing_;
  due_.add(name);
  log(table_.log_, LogLevel::kDebug, "closed volume {}", name);
  if (is_replaced(name, slot)) return;
  volume::PoolEntry entry = *offers_.find(name);
  if (entry.size_bytes == slot.opened_as->size_bytes && size_bytes > served_size_bytes(entry)) {
    entry.size_bytes = size_bytes;
  }
  if (used_bytes) entry.used_bytes = used_bytes;
  offers_.set(name, std::make_shared<const volume::PoolEntry>(std::move(entry)));
}

}  // namespace farblock::exports
