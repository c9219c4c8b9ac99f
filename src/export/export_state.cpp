#include "export/export_state.h"

#include <algorithm>

#include "os/error.h"

namespace farblock::exports {
namespace {

constexpr std::size_t kMaxStandings = 256;

// Undoes holder_of(), for a holder that may be known only from the state file.
ClaimStatus status_of_claim(const Claim& claim, bool has_keys) {
  std::string_view initiator = claim.holder();
  std::string_view key;
  const std::size_t mark = initiator.rfind(kKeyMark);
  if (has_keys && mark != std::string_view::npos && mark != 0 && initiator.ends_with(')')) {
    key = initiator.substr(mark + kKeyMark.size());
    key.remove_suffix(1);
    initiator = initiator.substr(0, mark - 1);
  }
  return {std::string(key), printable(initiator), claim.generation()};
}

}  // namespace

ExportState::ExportState(std::shared_ptr<ExportedVolume> volume, std::uint64_t first_counter,
                         std::uint64_t boot_id, TimePoint now)
    : exported(std::move(volume)),
      boot(boot_id),
      started_at(now),
      claim(exported->first_state.generation, exported->first_state.claimed, now,
            exported->first_state.holder),
      history(History::parse(exported->first_state.note)),
      flushes(history.flushes, epoch()),
      saver(exported->first_state),
      counter(first_counter) {}

CacheEpoch ExportState::epoch() const {
  if (cluster_lock() != nullptr) return {};  // It has no cache on this host.
  return {boot, exported->failed_syncs()};
}

VolumeState ExportState::present() const {
  return {claim.generation(), exported->failed_syncs(), claim.claimed(), claim.holder(),
          history.note()};
}

block::WriteMark ExportState::mark() const {
  const block::IoCounts counts = exported->counts();
  const bool changing = counts.changes_begun != counts.changes_ended;
  return {.identity = info().identity,
          .counter = counter,
          .changes = earlier_changes + counts.changes_begun + exported->volume->outside_changes(),
          .generation = claim.generation(),
          .stamp = history.stamp,
          .flags = (changing ? block::WriteMark::kChanging : 0) |
                   (claim.claimed() ? block::WriteMark::kClaimed : 0)};
}

Result<> ExportState::check_order(const std::string& holder, const AttachRequest& request,
                                  std::uint64_t connection_serial) const {
  // An attach can arrive after its initiator has given its connection up and attached on another.
  bool overtaken = claim.holder() == holder && claimed_on > connection_serial;
  bool has_other_instance = false;
  for (const Session* other : sessions.connected(holder)) {
    overtaken |= other->connection_serial > connection_serial;
    has_other_instance |= other->instance != request.instance;
  }
  if (overtaken) {
    return fail(Errc::kBusy, "{} has attached on a later connection", printable(holder));
  }
  // Two live initiators of one name must not fence each other in turn. A generation settles that.
  if (!has_other_instance || !request.again || (needs_claim(request) && request.generation != 0)) {
    return {};
  }
  return fail(Errc::kBusy, "another client named {} has attached; give each its own name",
              printable(holder));
}

Result<bool> ExportState::evaluate(const Claim::Request& request, TimePoint now) const {
  const std::string holder = printable(claim.holder());
  const auto held_by = [&](const Session& session) {
    return fail(Errc::kBusy,
                "volume {} is being written by {} {}; stop that writer, or take over with --force",
                exported->name, holder, session.whereabouts);
  };
  // Whether the request would take the claim of a holder that has lost it.
  if (history.stateless && claim.evaluate(request, TimePoint::min()) == Claim::Decision::kWait) {
    if (const Session* standby = standby_of_claim()) return held_by(*standby);
    if (has_just_started(now)) {
      return fail(kept_for(claim.holder()), "volume {}", exported->name);
    }
  }
  switch (claim.evaluate(request, now)) {
    case Claim::Decision::kGranted: return true;
    case Claim::Decision::kWait: return false;
    case Claim::Decision::kHeld:
      return held_by(**std::ranges::find(sessions.claimants(), claim.session(), &Session::id));
    case Claim::Decision::kUnrecorded:
      return fail(Errc::kFenced,
                  "the target has lost its record of volume {}'s writers, and cannot know that no "
                  "other has had it; keep its state folder, and restart this client",
                  exported->name);
    case Claim::Decision::kSuperseded: break;
  }
  return fail(Errc::kFenced, "{} has taken volume {} over",
              holder.empty() ? "another writer" : holder, exported->name);
}

// A generation that a restart would forget could let a superseded writer back in, and a stamp that
// it would remember would tell a reader that nothing was written. A stateless client that it would
// take for flushed could lose writes and not be told.
bool ExportState::needs_saved_state(const Session& session) const {
  if (cluster_lock() != nullptr) return false;
  if (session.generation > saver.durable().generation) return true;
  if (!session.writable) return false;
  const History saved = History::parse(saver.durable().note);
  return saved.stamp != 0 || (session.path && has_cache() &&
                              !FlushRecords::is_unflushed_in(saved.flushes, session.holder));
}

bool ExportState::awaits_save(const Session& session) const {
  if (cluster_lock() != nullptr || (!session.writable && session.generation == 0)) return false;
  return needs_saved_state(session) || saver.is_pending(history.note());
}

const Session* ExportState::standby_of_claim() const {
  if (!claim.claimed() || (cluster_lock() != nullptr && !locked)) return nullptr;
  const auto found = std::ranges::find_if(sessions.standbys(), [&](const Session* each) {
    return each->connection && each->holder == claim.holder() &&
           each->path->generation == claim.generation();
  });
  return found == sessions.standbys().end() ? nullptr : *found;
}

Standing ExportState::standing_of(const std::string& holder) const {
  const auto found = standings.find(holder);
  return found == standings.end() ? Standing{} : found->second;
}

Standing& ExportState::change_standing(const std::string& holder) {
  if (standings.size() >= kMaxStandings && !standings.contains(holder)) {
    standings.erase(std::ranges::min_element(standings, {}, [](const auto& each) {
      return std::pair(each.second.superseded_since > each.second.left_after,
                       each.second.left_after);
    }));
  }
  return standings[holder];
}

void ExportState::grant(const Claim::Request& request, const Session& session) {
  if (cluster_lock() == nullptr) {
    history.hand_over(claim.holder(), claim.claimed() ? claim.generation() : 0, request.name,
                      session.path.has_value());
  }
  claim.grant(request, session.id);
  claimed_on = session.connection_serial;
}

void ExportState::adopt_cluster_grant(const History& recorded, Effects& effects) {
  // While it was unlocked, other targets may have written.
  if (!std::exchange(locked, true)) counter = effects.random_id();
  history = recorded;
}

void ExportState::lose_claim(const Session& session, TimePoint now) {
  constexpr std::size_t kMaxAbsentWriters = 64;
  if (session.writable && info().shared && absent_writers.size() < kMaxAbsentWriters) {
    absent_writers.insert(session.holder);
  }
  claim.lose(standby_of_claim() == &session ? 0 : session.id, now);
}

void ExportState::record_writer(bool writable, Effects& effects) {
  if (cluster_lock() != nullptr) return;
  if (writable) history.stamp = 0;
  if (history.record == 0) history.record = effects.random_id();
  saver.request();
}

void ExportState::record_detach(const Session& session, const DetachRequest& request,
                                CacheEpoch epoch, Effects& effects, TimePoint now) {
  if (request.note && session.writable && info().shared) {
    shared_notes.on_detach(session.holder, *request.note, epoch);
  }
  if (session.writable && info().shared) {
    absent_writers.erase(session.holder);
    if (request.keep_claim) lose_claim(session, now);
  }
  if (claim.session() != session.id) return;
  if (request.note) history.set_writer(in_epoch(*request.note, epoch), session.instance);
  saver.request();
  if (request.keep_claim) return claim.lose(session.id, now);
  claim.release(session.id);
  // A cluster's record can be stamped only under the lock, and not when a reader asks.
  if (cluster_lock() != nullptr) history.stamp = effects.random_id();
}

void ExportState::record_leave(const Session& session, Effects& effects) {
  const std::string& holder = session.holder;
  absent_writers.erase(holder);
  const bool in_cluster = cluster_lock() != nullptr;
  if (history.stateless && claim.holder() == holder && claim.session() == 0) {
    claim.release(0);
    if (in_cluster) history.stamp = effects.random_id();
  }
  if (!in_cluster) history.superseded.remove(holder);
  // A cluster's record is not ours to change, and nobody can clear the bit of an older entry.
  const std::uint64_t since = !in_cluster ? history.superseded.since(holder)
                              : session.path->role == Role::kProtected ? session.path->generation
                                                                       : 0;
  if (since != 0) change_standing(holder).left_after = since;
  saver.request();
}

void ExportState::record_flushes() {
  history.flushes = flushes.stored(epoch());
  saver.request();
}

// A stamp that is never saved only makes a later comparison inconclusive.
bool ExportState::stamp(Effects& effects) {
  if (history.stamp != 0 || sessions.has_writer()) return false;
  history.stamp = effects.random_id();
  saver.request();
  return true;
}

VolumeStatus ExportState::status(bool has_keys) const {
  VolumeStatus all{.name = exported->name,
                   .state = lost ? "reopening" : "serving",
                   .cause = lost.value_or(""),
                   .size_bytes = exported->size().size_bytes,
                   .block_size_bytes = info().block_size_bytes,
                   .read_only = info().read_only,
                   .shared = info().shared,
                   .sessions = sessions.status(),
                   .io = exported->counts(),
                   .attaches = attaches,
                   .reconnects = reconnects,
                   .failed_syncs = exported->failed_syncs()};
  all.used_bytes = exported->space->used_bytes();
  all.free_bytes = exported->space->free_bytes();
  exported->describe_traffic(all);
  // What another target has granted since is not known here.
  if (cluster_lock() != nullptr ? locked : claim.claimed()) {
    all.claim = status_of_claim(claim, has_keys);
    all.claim->connected = has_connected_holder();
  }
  return all;
}

}  // namespace farblock::exports
