// The registry's part of a target's status.
#include "os/error.h"
#include "target/registry.h"

namespace farblock::target {
namespace {

// Undoes holder_of(), for a holder that may be known only from the state file.
ClaimStatus status_of_claim(const Claim& claim, bool keyed) {
  std::string_view initiator = claim.holder();
  std::string_view key;
  const std::size_t mark = initiator.rfind(kKeyMark);
  if (keyed && mark != std::string_view::npos && mark != 0 && initiator.ends_with(')')) {
    key = initiator.substr(mark + kKeyMark.size());
    key.remove_suffix(1);
    initiator = initiator.substr(0, mark - 1);
  }
  return {std::string(key), printable(initiator), claim.generation()};
}

}  // namespace

VolumeStatus Registry::status_of(const Shelf& shelf) const {
  const ExportedVolume& served = *shelf.served;
  const volume::Info& info = served.volume->info();
  VolumeStatus status{.name = served.name,
                      .state = shelf.lost ? "reopening" : "serving",
                      .cause = shelf.lost.value_or(""),
                      .size_bytes = served.size().size_bytes,
                      .block_size_bytes = info.block_size_bytes,
                      .read_only = info.read_only,
                      .shared = info.shared,
                      .io = served.counts(),
                      .attaches = shelf.attaches,
                      .reconnects = shelf.reconnects,
                      .failed_syncs = served.failed_syncs()};
  // What another target has granted since is not known here.
  if (served.volume->cluster() != nullptr ? shelf.locked : shelf.claim.claimed()) {
    status.claim = status_of_claim(shelf.claim, !access_.keys.empty());
  }
  for (const Session* session : shelf.sessions) {
    const bool live = session->link && session->open;
    const bool waits = live && clients_.at(*session->link).expected == protocol::Step::kAttach;
    status.sessions.push_back({.peer = printable(session->peer.address),
                               .transport = session->peer.transport,
                               .key = session->peer.key_name,
                               .initiator = printable(session->initiator),
                               .writable = session->writable,
                               .generation = session->generation,
                               .queues = session->queues,
                               .state = waits  ? "attaching"
                                        : live ? "attached"
                                               : "ending"});
    if (status.claim && session->link && session->generation != 0) status.claim->connected = true;
  }
  return status;
}

Status Registry::status() const {
  Status status{.refusals = refusals_};
  for (const auto& [name, entry] : names_) {
    status.volumes.push_back(
        entry.shelf != nullptr
            ? status_of(*entry.shelf)
            : VolumeStatus{.name = name, .state = "opening", .cause = entry.why_not_open});
  }
  return status;
}

}  // namespace farblock::target
