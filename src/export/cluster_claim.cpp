#include "export/cluster_claim.h"

#include "os/error.h"

namespace farblock::exports {
namespace {

using ClusterRecord = volume::ClusterLock::Record;

constexpr unsigned kMaxRaces = 20;

bool is_kept_from(const std::string& holder, const ClusterRecord& record, const History& last) {
  return record.claimed && last.stateless && record.holder != holder;
}

void hand_over(History& history, const ClusterRecord& record, const History& last,
               const std::string& holder, bool is_stateless) {
  history.writer = last.writer;
  history.last_pause = last.last_pause;
  history.stateless = last.stateless;
  history.superseded = last.superseded;
  history.hand_over(record.holder, record.claimed ? record.generation : 0, holder, is_stateless);
}

// Returns nothing if the client may ask for the claim.
std::optional<Verdict> judge_by_record(const PathClaim& request, const ClusterRecord& record,
                                       const History& last) {
  const bool is_own = last.stateless && record.holder == request.holder;
  if (request.standby_generation != 0) {
    if (!is_own) return superseded_verdict(request.standby_generation);
    if (record.generation != request.standby_generation) return Verdict{};
    return std::nullopt;
  }
  const auto since = last.superseded_since(request.holder, record.holder, request.standing);
  if (since != 0) return superseded_verdict(since);
  if (is_own && record.claimed && record.locked_elsewhere) {
    return Verdict{Role::kStandby, record.generation};
  }
  return std::nullopt;
}

}  // namespace

Result<ClusterGrant> take_cluster_claim(volume::ClusterLock& cluster, const std::string& holder,
                                        const AttachRequest& request,
                                        const block::WriteMark& own_mark, History history,
                                        bool just_started) {
  for (unsigned race = 0; race < kMaxRaces; ++race) {
    const auto record = cluster.read_claim();
    FARBLOCK_TRY(record);
    const History last = History::parse(record->note);
    const auto succession = check_succession(
        holder, request, {record->holder, last, mark_in_cluster(own_mark, *record)}, {});
    FARBLOCK_TRY(succession);
    if (just_started && request.generation == 0 && !request.force && !record->locked_elsewhere &&
        is_kept_from(holder, *record, last)) {
      return fail(kept_for(record->holder));
    }
    hand_over(history, *record, last, holder, false);
    history.set_writer(succession->note, request.instance);
    const auto generation =
        cluster.take_claim({holder, request.generation, request.force, request.instance,
                            history.note(), *record, succession->continues_paused});
    if (generation) return ClusterGrant{*generation, *succession, history};
    const auto& [code, cause] = generation.error();
    if (code == Errc::kBusy && record->claimed && !last.whereabouts.empty()) {
      return fail(code, "{} (its last writer attached {})", cause, last.whereabouts);
    }
    if (code != Errc::kCancelled) return fail(generation.error());
  }
  return fail(Errc::kTimedOut, "other writers keep claiming it");
}

Result<ClusterVerdict> take_cluster_path(volume::ClusterLock& cluster, const PathClaim& request) {
  for (unsigned race = 0; race < kMaxRaces; ++race) {
    const auto record = cluster.read_claim();
    FARBLOCK_TRY(record);
    const History last = History::parse(record->note);
    if (const auto verdict = judge_by_record(request, *record, last)) {
      return ClusterVerdict{*verdict};
    }
    if (request.just_started && !record->locked_elsewhere &&
        is_kept_from(request.holder, *record, last)) {
      return ClusterVerdict{held_verdict(kept_for(record->holder))};
    }
    History history{.whereabouts = request.whereabouts};
    hand_over(history, *record, last, request.holder, true);
    history.set_writer(block::WriterNote{}, 0);
    // A client that goes on with its cache does so only if no other Ceph client has written.
    const bool goes_on = request.standby_generation != 0 ||
                         (record->claimed && last.stateless && record->holder == request.holder &&
                          request.standing.left_after < record->generation);
    const auto generation = cluster.take_claim({.holder = request.holder,
                                                .generation = goes_on ? record->generation : 0,
                                                .note = history.note(),
                                                .expected = *record,
                                                .renews = goes_on});
    if (generation) return ClusterVerdict{{Role::kActive, *generation}, history};
    const Errc code = generation.error().code;
    if (code == Errc::kBusy) return ClusterVerdict{held_verdict(generation.error())};
    if (code == Errc::kFenced) return ClusterVerdict{superseded_verdict(record->generation)};
    if (code != Errc::kCancelled) return fail(generation.error());
  }
  return fail(Errc::kTimedOut, "other writers keep claiming it");
}

block::WriteMark mark_in_cluster(block::WriteMark own, const volume::ClusterLock::Record& record) {
  if (!record.ours || record.generation != own.generation) own.counter = 0;
  own.generation = record.generation;
  own.stamp = History::parse(record.note).stamp;
  // No writer has had the image, or the last one left through a target that stamps nothing.
  if (own.stamp == 0 && !record.claimed) own.stamp = record.generation + 1;
  own.flags =
      (own.flags & block::WriteMark::kChanging) | (record.claimed ? block::WriteMark::kClaimed : 0);
  return own;
}

}  // namespace farblock::exports
