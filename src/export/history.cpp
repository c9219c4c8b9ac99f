#include "export/history.h"

#include <algorithm>

#include "export/claim.h"
#include "os/error.h"

namespace farblock::exports {
namespace {

using block::WriteMark;
using block::WriterNote;

// The holder's whereabouts follow it.
struct StoredHistory {
  WriterNote writer;
  Le64 last_paused_at = 0;
  Le64 pause_left_by = 0;
  Le64 stamp = 0;
  Le64 record = 0;
  Le32 has_writer = 0;
  Le32 whereabouts_bytes = 0;
};
static_assert(sizeof(StoredHistory) == 80);

// Follows the whereabouts, unless it would be all zeros. Its two parts follow it.
struct StoredStateless {
  Le32 has_the_claim = 0;
  Le16 superseded_bytes = 0;
  Le16 flushes_bytes = 0;
};
static_assert(sizeof(StoredStateless) == 8);

constexpr std::size_t kMaxWhereaboutsBytes = 200;
constexpr std::size_t kMaxSharedNotes = 1024;

// A volume that may have been written counts as written.
bool is_outdated(const WriteMark& since, const WriteMark& now) {
  return since.identity != 0 && block::written_between(since, now) != block::Written::kNo;
}

}  // namespace

History History::parse(std::string_view note) {
  Bytes rest = bytes_of_text(note);
  const auto stored = take<StoredHistory>(rest);
  if (!stored || stored->whereabouts_bytes > rest.size()) return {};
  History history{stored->has_writer != 0 ? std::optional(stored->writer) : std::nullopt,
                  {stored->last_paused_at, stored->pause_left_by},
                  stored->stamp,
                  stored->record,
                  printable(text_of(rest.first(stored->whereabouts_bytes)))};
  rest = rest.subspan(stored->whereabouts_bytes);
  const auto more = take<StoredStateless>(rest);
  if (!more || !within(more->superseded_bytes, more->flushes_bytes, rest.size())) return history;
  history.stateless = more->has_the_claim != 0;
  history.superseded = Superseded::parse(text_of(rest.first(more->superseded_bytes)));
  history.flushes = text_of(rest.subspan(more->superseded_bytes, more->flushes_bytes));
  return history;
}

std::string History::note() const {
  const std::string names = superseded.stored();
  std::string more;
  if (stateless || !names.empty() || !flushes.empty()) {
    more =
        raw_text_of(StoredStateless{stateless ? 1U : 0U, static_cast<std::uint16_t>(names.size()),
                                    static_cast<std::uint16_t>(flushes.size())}) +
        names + flushes;
  }
  if (!writer && stamp == 0 && record == 0 && whereabouts.empty() && more.empty()) return "";
  const std::string place = whereabouts.substr(0, kMaxWhereaboutsBytes);
  const StoredHistory stored{writer.value_or(WriterNote{}),
                             last_pause.position,
                             last_pause.left_by,
                             stamp,
                             record,
                             writer ? 1U : 0U,
                             static_cast<std::uint32_t>(place.size())};
  return raw_text_of(stored) + place + more;
}

void History::set_writer(const std::optional<WriterNote>& next, std::uint64_t instance) {
  if (writer && writer->position != 0) last_pause = {writer->position, instance};
  writer = next;
}

void History::hand_over(const std::string& last_holder, std::uint64_t unreleased,
                        const std::string& holder, bool is_stateless) {
  if (stateless && unreleased != 0 && (!is_stateless || holder != last_holder)) {
    superseded.add(last_holder, unreleased);
  }
  if (is_stateless) superseded.remove(holder);
  stateless = is_stateless;
}

std::uint64_t History::superseded_since(const std::string& holder, const std::string& last_holder,
                                        const Standing& standing) const {
  if (stateless && holder == last_holder) return 0;
  const std::uint64_t since = std::max(superseded.since(holder), standing.superseded_since);
  return since > standing.left_after ? since : 0;
}

Verdict superseded_verdict(std::uint64_t generation) {
  return {Role::kProtected, generation,
          "it is superseded: another writer has had the volume since it lost its claim; unmount "
          "the disk there, disconnect all of its paths, and connect again"};
}

// The refusal ends with a remedy that is not this client's.
Verdict held_verdict(const Error& refusal) {
  return {Role::kProtected, 0,
          refusal.message.substr(0, refusal.message.rfind("; ")) +
              "; once the volume is free, disconnect and connect again"};
}

Error kept_for(const std::string& holder) {
  return make_error(
      Errc::kBusy,
      "it is kept for its writer {} for {:g} s after the target's start; wait, or take "
      "over with --force",
      printable(holder), in_seconds(Claim::kKeptForStateless));
}

WriterNote in_epoch(WriterNote note, CacheEpoch epoch) {
  std::uint32_t flags = note.flags & (WriterNote::kUnflushed | WriterNote::kLost);
  if ((flags & WriterNote::kUnflushed) != 0 &&
      (note.boot != epoch.boot || note.failed_syncs != epoch.failed_syncs)) {
    flags |= WriterNote::kLost;
  }
  // A running writer may write at any time, and may never get to say so.
  if (note.position == 0) flags |= WriterNote::kUnflushed;
  return {note.guest, note.position, epoch.boot, epoch.failed_syncs, flags};
}

void SharedNotes::on_detach(const std::string& holder, const WriterNote& note, CacheEpoch epoch) {
  notes_.erase(holder);
  if (note.guest == 0 || note.flags == 0) return;
  if (notes_.size() >= kMaxSharedNotes) notes_.erase(notes_.begin());
  notes_[holder] = in_epoch(note, epoch);
}

// Guests are not matched by position, which is final only when all their rings have started.
std::uint32_t SharedNotes::inherit(const std::string& holder, const AttachConditions& conditions,
                                   CacheEpoch epoch) {
  if (!conditions.migrated) return 0;
  std::uint32_t flags = 0;
  std::erase_if(notes_, [&](const auto& entry) {
    if (entry.second.guest != conditions.note.guest) return false;
    flags |= in_epoch(entry.second, epoch).flags;
    return true;
  });
  on_detach(holder, {conditions.note.guest, 0, epoch.boot, epoch.failed_syncs, flags}, epoch);
  return flags;
}

Result<Succession> check_succession(const std::string& holder, const AttachRequest& request,
                                    const Predecessor& predecessor, CacheEpoch epoch) {
  const std::optional<WriterNote>& last = predecessor.history.writer;
  const bool is_new = request.generation == 0;
  const bool last_is_paused = last && last->position != 0;
  if (!request.conditions) {
    // A bridge that sends no conditions cannot show that its guest is the paused one. It claims
    // only after it has attached to read, which no other client does.
    return Succession{.continues_paused = is_new && request.again && last_is_paused};
  }
  const AttachConditions& conditions = *request.conditions;
  Succession succession{.note = in_epoch(conditions.note, epoch)};
  if (!is_new) return succession;

  const bool same_guest = last && last->guest != 0 && last->guest == conditions.note.guest;
  succession.continues_paused = last_is_paused && last->position == conditions.started_at;
  const LastPause& pause = predecessor.history.last_pause;
  const bool ran_on = conditions.started_at == pause.position && request.instance != pause.left_by;
  // A source that was killed or cut off could not say where its guest stopped.
  const bool may_be_running = conditions.migrated && last && last->guest != 0 && !last_is_paused;
  if (succession.continues_paused || (may_be_running && same_guest && !ran_on)) {
    succession.inherited = in_epoch(*last, epoch).flags;
    succession.note->flags = succession.note->flags | succession.inherited;
    return succession;
  }
  if (request.force) return succession;
  // It may yet turn out to be this guest's source: the two may not have seen the same first ring,
  // or an idle guest may pause where it did before.
  if (may_be_running) {
    return fail(Errc::kBusy, "its last writer, {}, has not paused", printable(predecessor.holder));
  }
  if (conditions.migrated && (last || predecessor.mark.generation == 0)) {
    return fail(Errc::kDataLost,
                "this guest was migrated or restored, and was not the volume's last writer in that "
                "state; restart the guest, or go on regardless with --force");
  }
  // The last claim under its own name was granted on these same conditions.
  if (predecessor.holder != holder && is_outdated(conditions.read_since, predecessor.mark)) {
    return fail(Errc::kDataLost,
                "{} may have written to it since this client began to read it; restart the client",
                printable(predecessor.holder));
  }
  return succession;
}

std::string whereabouts_of(const AttachRequest& request, const std::string& address) {
  if (!request.conditions || request.conditions->host.empty()) return printable("from " + address);
  return printable(fmt::format("on host {}, from {}", request.conditions->host, address));
}

}  // namespace farblock::exports
