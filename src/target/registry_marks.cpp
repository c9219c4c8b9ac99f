// Write marks, by which a reader learns whether a volume was written between two moments.
#include <algorithm>

#include "os/error.h"
#include "target/registry.h"
#include "volume/cluster_lock.h"

namespace farblock::target {

using protocol::WriteMark;

bool Registry::has_writer(const Shelf& shelf) {
  return std::any_of(shelf.sessions.begin(), shelf.sessions.end(),
                     [](const Session* each) { return each->writable; });
}

WriteMark Registry::mark_of(const Shelf& shelf) {
  const block::IoCounts counts = shelf.served->counts();
  const std::uint32_t flags =
      (counts.changes_begun != counts.changes_ended ? WriteMark::kChanging : 0) |
      (shelf.claim.claimed() ? WriteMark::kClaimed : 0);
  return {.identity = shelf.served->volume->info().identity,
          .counter = shelf.counter,
          .changes = counts.changes_begun + shelf.served->volume->outside_changes(),
          .generation = shelf.claim.generation(),
          .stamp = shelf.history.stamp,
          .flags = flags};
}

WriteMark Registry::mark_in_cluster(WriteMark own, const volume::Cluster::Record& record) {
  if (!record.ours || record.generation != own.generation) own.counter = 0;
  own.generation = record.generation;
  own.stamp = History::parse(record.note).stamp;
  // No writer has had the image, or the last one left through a target that stamps nothing.
  if (own.stamp == 0 && !record.claimed) own.stamp = record.generation + 1;
  own.flags = (own.flags & WriteMark::kChanging) | (record.claimed ? WriteMark::kClaimed : 0);
  return own;
}

void Registry::finish_mark(ConnectionId link, Client& client, const Result<WriteMark>& mark) {
  const protocol::Control request = *std::exchange(client.mark_request, std::nullopt);
  if (!mark) return answer(link, client, request, fail(mark.error()));
  protocol::Control reply;
  reply.set_body(*mark);
  answer(link, client, request, std::move(reply));
}

void Registry::tend_mark(ConnectionId link, Client& client) {
  if (!client.mark_request || client.awaits_mark) return;
  if (client.shelf == nullptr) {
    return finish_mark(link, client, fail(Errc::kProtocol, "received mark, but expected query"));
  }
  Shelf& shelf = *client.shelf;
  volume::Volume& volume = *shelf.served->volume;
  if (volume.cluster() == nullptr) {
    const auto asked = client.mark_request->body_as<protocol::MarkRequest>();
    const bool lasting = asked && (asked->flags & protocol::MarkRequest::kLasting) != 0;
    // A stamp that is never saved only makes a later comparison inconclusive.
    if (lasting && shelf.history.stamp == 0 && !has_writer(shelf)) {
      shelf.history.stamp = effects_.new_session_id();
      shelf.save_wanted = true;
    }
    return finish_mark(link, client, mark_of(shelf));
  }
  // Other targets write to it too, and keep no record of that.
  if (volume.info().shared) return finish_mark(link, client, WriteMark{});
  if (shelf.locked && has_writer(shelf)) return finish_mark(link, client, mark_of(shelf));
  if (!shelf.busy) ask_cluster_for_mark(link, client);
}

void Registry::ask_cluster_for_mark(ConnectionId link, Client& client) {
  Shelf& shelf = *client.shelf;
  shelf.busy = client.awaits_mark = true;
  effects_.run([&shelf, link, volume = shelf.served->volume]() -> Event {
    return [&shelf, link, record = volume->cluster()->read_claim()](Registry& self) {
      shelf.busy = false;
      const auto found = self.clients_.find(link);
      if (found == self.clients_.end() || found->second.gone) return;
      found->second.awaits_mark = false;
      if (record) {
        return self.finish_mark(link, found->second, mark_in_cluster(mark_of(shelf), *record));
      }
      self.finish_mark(
          link, found->second,
          fail(Errc::kRefused, "volume {}: {}", shelf.served->name, record.error().message));
    };
  });
}

}  // namespace farblock::target
