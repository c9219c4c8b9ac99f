// Volumes that several targets serve. Their cluster judges claims and shuts other targets out; the
// registry still fences its own sessions. Each call to the cluster is a Job, one at a time.
#include <algorithm>

#include "os/error.h"
#include "target/registry.h"
#include "volume/cluster_lock.h"

namespace farblock::target {
namespace {

constexpr Duration kAskClusterAgainAfter = std::chrono::seconds(1);
constexpr unsigned kMaxRacesForClaim = 20;

}  // namespace

void Registry::on_grown(std::uint64_t volume) {
  const Shelf* shelf = shelf_of(volume);
  if (shelf != nullptr) FARBLOCK_ASSERT(shelf->served->update_size().has_value());
}

void Registry::on_lost(std::uint64_t volume, const std::string& why) {
  Shelf* shelf = shelf_of(volume);
  if (shelf == nullptr) return;
  if (!shelf->lost) {
    log(options_.log, LogLevel::kWarning, "volume {} has to be reopened: {}", shelf->served->name,
        why);
    shelf->try_again_at.reset();
  }
  shelf->lost = why;
  ++shelf->losses;
  shelf->locked = false;
  dismiss_all_of(*shelf, "the target has lost the volume");
}

bool Registry::owes_drop(const Shelf& shelf) {
  return shelf.locked &&
         std::none_of(shelf.sessions.begin(), shelf.sessions.end(), [](const Session* each) {
           return each->generation != 0 && each->link.has_value();
         });
}

Result<Registry::ClusterGrant> Registry::take_from_cluster(volume::Cluster& cluster,
                                                           const Applicant& applicant,
                                                           const protocol::WriteMark& own_mark,
                                                           History history) {
  for (unsigned race = 0; race < kMaxRacesForClaim; ++race) {
    const auto record = cluster.read_claim();
    FARBLOCK_TRY(record);
    const History last = History::parse(record->note);
    const auto succession =
        judge_succession(applicant, {record->holder, last, mark_in_cluster(own_mark, *record)}, {});
    FARBLOCK_TRY(succession);
    history.writer = last.writer;
    history.last_pause = last.last_pause;
    history.set_writer(succession->note, applicant.attach.instance);
    const auto generation =
        cluster.take_claim({.holder = applicant.holder,
                            .generation = applicant.attach.generation,
                            .force = (applicant.attach.flags & protocol::Attach::kForce) != 0,
                            .instance = applicant.attach.instance,
                            .note = history.note(),
                            .judged = *record,
                            .succeeds_paused = succession->continues_paused});
    if (generation) return ClusterGrant{*generation, *succession, history};
    const auto& [code, cause] = generation.error();
    if (code == Errc::kBusy && record->claimed && !last.whereabouts.empty()) {
      return fail(code, "{} (its last writer attached {})", cause, last.whereabouts);
    }
    if (code != Errc::kCancelled) return fail(generation.error());
  }
  return fail(Errc::kTimedOut, "other writers keep claiming it");
}

void Registry::ask_cluster(ConnectionId link, Client& client) {
  Shelf& shelf = *client.shelf;
  // Until the drop, the cluster takes a writer that has gone for one that is still there.
  if (shelf.busy || owes_drop(shelf)) return;
  shelf.busy = client.awaits_job = true;
  const Applicant applicant = applicant_of(client);
  const bool paused = applicant.terms && applicant.terms->note.position != 0;
  const History history{.stamp = paused ? effects_.new_session_id() : 0,
                        .whereabouts = whereabouts_of(applicant.terms, client.peer.address)};
  effects_.run([&shelf, link, volume = shelf.served->volume, applicant, history,
                mark = mark_of(shelf)]() -> Event {
    return [&shelf, link, holder = applicant.holder,
            grant = take_from_cluster(*volume->cluster(), applicant, mark, history)](
               Registry& self) { self.on_cluster_answer(shelf, link, holder, grant); };
  });
}

void Registry::on_cluster_answer(Shelf& shelf, ConnectionId link, const std::string& holder,
                                 const Result<ClusterGrant>& grant) {
  shelf.busy = false;
  Client* const client = end_wait_for_job(link);
  if (shelf.lost) return;
  if (!grant) {
    if (client == nullptr) return;
    const auto& [code, cause] = grant.error();
    const bool is_verdict = code == Errc::kBusy || code == Errc::kFenced || code == Errc::kDataLost;
    return finish_step(
        link, *client,
        fail(is_verdict ? code : Errc::kRefused, "volume {}: {}", shelf.served->name, cause));
  }
  // While it was unlocked, other targets may have written.
  if (!std::exchange(shelf.locked, true)) shelf.counter = effects_.new_session_id();
  shelf.history = grant->history;
  const Claim::Request granted{holder, grant->generation, false};
  if (client != nullptr) {
    const Result<> in_order = check_order(*client, holder);
    if (in_order) return begin_session(link, *client, &granted, grant->succession);
    finish_step(link, *client, fail(in_order.error()));
  }
  // Nobody takes the claim up, but the earlier writer has lost it all the same.
  shelf.claim.grant(granted, 0);
  for (Session* session : shelf.sessions) {
    if (session->generation != 0) fence(*session, holder);
  }
}

void Registry::drop_claim(Shelf& shelf) {
  shelf.busy = true;
  effects_.run([&shelf, volume = shelf.served->volume, released = !shelf.claim.claimed(),
                note = shelf.history.note()]() -> Event {
    return [&shelf, outcome = volume->cluster()->drop_claim(released, note)](Registry& self) {
      shelf.busy = false;
      if (!shelf.locked) return;  // It was lost meanwhile.
      // Closing the volume lets go of it too.
      shelf.failed = shelf.locked = !outcome && !self.stopping_ && !shelf.let_go;
      if (outcome) return;
      log(self.options_.log, LogLevel::kWarning, "cannot give up the claim on volume {}: {}",
          shelf.served->name, outcome.error().message);
    };
  });
}

void Registry::reopen(Shelf& shelf) {
  shelf.busy = true;
  effects_.run([&shelf, volume = shelf.served->volume, losses = shelf.losses]() -> Event {
    return [&shelf, losses, outcome = volume->cluster()->reopen()](Registry& self) {
      shelf.busy = false;
      const std::string& name = shelf.served->name;
      if (!outcome) {
        const std::string& cause = outcome.error().message;
        shelf.failed = true;
        if (std::exchange(shelf.lost, cause) == cause) return;
        log(self.options_.log, LogLevel::kError, "cannot reopen volume {}: {}; trying again", name,
            cause);
      } else if (shelf.losses == losses) {
        shelf.lost.reset();
        log(self.options_.log, LogLevel::kInfo, "reopened volume {}", name);
        self.on_grown(shelf.served->id);
      }
    };
  });
}

void Registry::tend_cluster(Shelf& shelf, TimePoint now) {
  if (shelf.busy || (!shelf.lost && !shelf.locked)) return;
  if (std::exchange(shelf.failed, false)) shelf.try_again_at = now + kAskClusterAgainAfter;
  if (shelf.try_again_at && now < *shelf.try_again_at) return wake_by(*shelf.try_again_at);
  shelf.try_again_at.reset();
  // A session stays until the last of its requests has ended.
  if (shelf.lost) {
    if (shelf.sessions.empty() && !stopping_ && !shelf.let_go) reopen(shelf);
  } else if (std::none_of(shelf.sessions.begin(), shelf.sessions.end(),
                          [](const Session* each) { return each->generation != 0; })) {
    drop_claim(shelf);
  }
}

}  // namespace farblock::target
