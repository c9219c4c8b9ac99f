#include "export/history.h"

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
  return {stored->has_writer != 0 ? std::optional(stored->writer) : std::nullopt,
          {stored->last_paused_at, stored->pause_left_by},
          stored->stamp,
          stored->record,
          printable(text_of(rest.first(stored->whereabouts_bytes)))};
}

std::string History::note() const {
  if (!writer && stamp == 0 && record == 0 && whereabouts.empty()) return "";
  const std::string place = whereabouts.substr(0, kMaxWhereaboutsBytes);
  const StoredHistory stored{writer.value_or(WriterNote{}),
                             last_pause.position,
                             last_pause.left_by,
                             stamp,
                             record,
                             writer ? 1U : 0U,
                             static_cast<std::uint32_t>(place.size())};
  return raw_text_of(stored) + place;
}

void History::set_writer(const std::optional<WriterNote>& next, std::uint64_t instance) {
  if (writer && writer->position != 0) last_pause = {writer->position, instance};
  writer = next;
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
