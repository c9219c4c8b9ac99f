#include "export/cluster_claim.h"

#include "os/error.h"

namespace farblock::exports {

Result<ClusterGrant> take_cluster_claim(volume::ClusterLock& cluster, const std::string& holder,
                                        const AttachRequest& request,
                                        const block::WriteMark& own_mark, History history) {
  constexpr unsigned kMaxRaces = 20;
  for (unsigned race = 0; race < kMaxRaces; ++race) {
    const auto record = cluster.read_claim();
    FARBLOCK_TRY(record);
    const History last = History::parse(record->note);
    const auto succession = check_succession(
        holder, request, {record->holder, last, mark_in_cluster(own_mark, *record)}, {});
    FARBLOCK_TRY(succession);
    history.writer = last.writer;
    history.last_pause = last.last_pause;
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
