#include "export/on_demand/carried_state.h"

namespace farblock::exports {
namespace {

template <std::size_t Size>
void add_each(std::array<std::uint64_t, Size>& sums, const std::array<std::uint64_t, Size>& more) {
  for (std::size_t i = 0; i < Size; ++i) sums[i] += more[i];
}

}  // namespace

CarriedState::CarriedState(const ExportState& state, VolumeStatus status)
    : status_(std::move(status)),
      identity_(state.info().identity),
      stored_(state.present()),
      shows_writers_(state.history.stamp != 0 || (!state.info().shared && !state.claim.claimed())),
      counter_(state.counter),
      changes_(state.earlier_changes + state.exported->counts().changes_begun),
      claimed_on_(state.claimed_on),
      kept_until_(state.claim.kept_until()),
      shared_notes_(state.shared_notes),
      standings_(state.standings) {}

void CarriedState::restore(ExportState& state) const {
  state.attaches = status_.attaches;
  state.reconnects = status_.reconnects;
  if (state.info().identity != identity_) return;
  state.claimed_on = claimed_on_;
  state.shared_notes = shared_notes_;
  state.standings = standings_;
  const ExportedVolume& exported = *state.exported;
  // Or a writer that gives up before then, and asks again, would wait anew at each opening.
  if (exported.first_state == stored_) state.claim.lose(0, kept_until_ - Claim::kKeptFor);
  // Marks stay comparable only if nobody can have written meanwhile. Another process's write gives
  // a new identity, and a target that shares the state folder changes the state file.
  const bool is_unwritten = exported.state_file
                                ? shows_writers_ && exported.first_state == stored_
                                : state.info().read_only && !exported.state_folder.empty();
  if (!is_unwritten) return;
  state.counter = counter_;
  state.earlier_changes = changes_;
}

void CarriedState::add_counts(VolumeStatus& status) const {
  const block::IoCounts& earlier = status_.io;
  add_each(status.io.operations, earlier.operations);
  add_each(status.io.bytes, earlier.bytes);
  add_each(status.io.errors, earlier.errors);
  add_each(status.io.latency.buckets, earlier.latency.buckets);
  status.io.latency.sum += earlier.latency.sum;
  status.io.changes_begun += earlier.changes_begun;
  status.io.changes_ended += earlier.changes_ended;
  status.delayed += status_.delayed;
}

}  // namespace farblock::exports
