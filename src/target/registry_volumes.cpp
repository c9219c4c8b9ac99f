// Volumes that come and go, and the saving of their state.
#include <algorithm>

#include "os/error.h"
#include "target/registry.h"

namespace farblock::target {
namespace {

constexpr Duration kSaveAgainAfter = std::chrono::seconds(1);

}  // namespace

void Registry::announce(const std::string& name, std::string why_not_open) {
  names_[name].why_not_open = std::move(why_not_open);
}

void Registry::add(std::shared_ptr<ExportedVolume> volume, TimePoint now) {
  const VolumeState& state = volume->first_state;
  Name& name = names_[volume->name];
  shelves_.push_back({std::move(volume), Claim(state.generation, state.claimed, now, state.holder),
                      state, History::parse(state.note), effects_.new_session_id()});
  name = {&shelves_.back()};
}

void Registry::remove(const std::string& name, LetGo let_go) {
  const auto entry = names_.extract(name);
  if (entry.empty() || entry.mapped().shelf == nullptr) return;
  entry.mapped().shelf->let_go = std::move(let_go);
  dismiss_all_of(*entry.mapped().shelf, "the volume was removed");
}

Registry::Shelf* Registry::shelf_of(std::uint64_t volume) {
  const auto found = std::find_if(shelves_.begin(), shelves_.end(),
                                  [&](const Shelf& shelf) { return shelf.served->id == volume; });
  return found == shelves_.end() ? nullptr : &*found;
}

void Registry::dismiss_all_of(const Shelf& shelf, const std::string& why) {
  for (auto& [link, client] : clients_) {
    if (client.shelf == &shelf) dismiss(link, client, why);
  }
}

void Registry::on_sync_failed(std::uint64_t volume) {
  if (Shelf* shelf = shelf_of(volume)) shelf->save_wanted = true;
}

// A generation that a restart would forget could let a superseded writer back in, and a stamp that
// it would remember would tell a reader that nothing was written.
bool Registry::needs_saved_state(const Session& session) {
  const Shelf& shelf = *session.shelf;
  if (shelf.served->volume->cluster() != nullptr) return false;
  return session.generation > shelf.durable.generation ||
         (session.writable && History::parse(shelf.durable.note).stamp != 0);
}

bool Registry::is_saving_history(const Shelf& shelf) {
  if (shelf.served->volume->cluster() != nullptr) return false;
  const std::string note = shelf.history.note();
  if (shelf.saving && shelf.saving->note != note) return true;
  return (shelf.saving || shelf.save_wanted) && shelf.durable.note != note;
}

void Registry::save(Shelf& shelf, TimePoint now) {
  if (shelf.saving) return;
  // Linux will not report a failed sync again, so a restart must not forget it.
  const bool owed = shelf.served->failed_syncs() != shelf.durable.failed_syncs || shelf.save_failed;
  if (!std::exchange(shelf.save_wanted, false) && !(owed && now >= shelf.save_again_at)) {
    if (owed) wake_by(shelf.save_again_at);
    return;
  }
  const VolumeState state{shelf.claim.generation(), shelf.served->failed_syncs(),
                          shelf.claim.claimed(), shelf.claim.holder(), shelf.history.note()};
  shelf.save_failed = false;
  if (state == shelf.durable) return;
  shelf.saving = state;
  shelf.save_again_at = now + kSaveAgainAfter;
  effects_.save(*shelf.served, state);
}

void Registry::on_saved(std::uint64_t volume, const Result<>& outcome) {
  Shelf& shelf = *shelf_of(volume);
  VolumeState state = *std::exchange(shelf.saving, std::nullopt);
  if (outcome) {
    shelf.durable = std::move(state);
    return;
  }
  shelf.save_failed = true;
  log(options_.log, LogLevel::kError, "volume {}: {}", shelf.served->name, outcome.error().message);
  for (auto& [link, client] : clients_) {
    if (client.session == 0 || client.shelf != &shelf) continue;
    Session& session = sessions_.at(client.session);
    if (client.expected != protocol::Step::kAttach || !needs_saved_state(session)) continue;
    finish_step(link, client, fail(outcome.error(), "cannot record the claim"));
    shelf.claim.release(std::exchange(client.session, 0));
    session.link.reset();
  }
}

void Registry::tend_shelves(TimePoint now) {
  for (auto shelf = shelves_.begin(); shelf != shelves_.end();) {
    // A guest that has detached may only have been saved, or have lost its bridge for a while.
    const bool had_guest = shelf->history.writer && shelf->history.writer->guest != 0;
    shelf->served->volume->set_in_use(!shelf->sessions.empty() || shelf->claim.claimed() ||
                                      had_guest);
    save(*shelf, now);
    tend_cluster(*shelf, now);
    if (shelf->let_go && shelf->sessions.empty() && !shelf->saving && !shelf->busy &&
        !shelf->locked) {
      shelf->let_go(std::move(shelf->served));
      shelf = shelves_.erase(shelf);
    } else {
      ++shelf;
    }
  }
}

}  // namespace farblock::target
