// The attach: who may have a session, who gets the claim, and whom that fences.
#include <algorithm>

#include "os/error.h"
#include "target/registry.h"

namespace farblock::target {

using protocol::Attach;
using protocol::Control;

namespace {

bool needs_claim(const Attach& attach, const ExportedVolume& served) {
  return (attach.flags & Attach::kWrite) != 0 && !served.volume->info().shared;
}

}  // namespace

Result<> Registry::check_attach(const Client& client) const {
  const auto attach = client.pending->body_as<Attach>();
  if (!attach) return fail(Errc::kProtocol, "the attach is malformed");
  if (!protocol::is_initiator_name(client.pending->text)) {
    return fail(Errc::kInvalidArgument,
                "an initiator's name has 1 to {} bytes, and no control character",
                protocol::kMaxNameBytes);
  }
  if ((attach->flags & ~(Attach::kWrite | Attach::kForce | Attach::kAgain)) != 0) {
    return fail(Errc::kUnsupported, "the attach has flags that this target does not know");
  }
  if ((attach->flags & Attach::kWrite) == 0) return {};
  const ExportedVolume& served = *client.shelf->served;
  if (served.volume->info().read_only) {
    return fail(Errc::kReadOnly, "volume {} is read-only; open it for reading only", served.name);
  }
  if (right_of(client, served.name) != Right::kWrite) {
    return fail(Errc::kAccessDenied,
                "this key may only read volume {}; open it for reading only, or add the key to its "
                "writers",
                served.name);
  }
  return {};
}

Result<> Registry::check_room(const Client& client, const std::string& holder) const {
  const ConnectionLimits& limits = options_.limits;
  if (sessions_.size() < std::min(limits.sessions, limits.sessions_per_key)) return {};
  std::uint32_t all = 0;
  std::uint32_t of_key = 0;
  for (const auto& [id, other] : sessions_) {
    // One that comes back takes its own place.
    if (!other.link || (other.shelf == client.shelf && other.holder == holder)) continue;
    ++all;
    if (other.peer.key_name == client.peer.key_name) ++of_key;
  }
  if (of_key >= limits.sessions_per_key && access_.has_several_names()) {
    return fail(Errc::kNoResources, "one key has at most {} sessions; close some of its disks",
                limits.sessions_per_key);
  }
  if (all < limits.sessions) return {};
  return fail(Errc::kNoResources, "a target has at most {} sessions; use another target",
              limits.sessions);
}

Result<> Registry::check_order(const Client& client, const std::string& holder) const {
  const Shelf& shelf = *client.shelf;
  const Attach attach = *client.pending->body_as<Attach>();
  // An attach can arrive after its initiator has given its connection up and attached on another.
  bool overtaken = shelf.claim.holder() == holder && shelf.claimed_on > client.serial;
  bool has_namesake = false;
  for (const Session* other : shelf.sessions) {
    if (!other->link || other->holder != holder) continue;
    overtaken |= clients_.at(*other->link).serial > client.serial;
    has_namesake |= other->instance != attach.instance;
  }
  if (overtaken)
    return fail(Errc::kBusy, "{} has attached on a later connection", printable(holder));
  // Two live initiators of one name must not fence each other in turn. A generation settles that.
  const bool resumes_claim = needs_claim(attach, *shelf.served) && attach.generation != 0;
  if (has_namesake && (attach.flags & Attach::kAgain) != 0 && !resumes_claim) {
    return fail(Errc::kBusy, "another client named {} has attached; give each its own name",
                printable(holder));
  }
  return {};
}

Result<bool> Registry::judge(const Shelf& shelf, const Claim::Request& ask, TimePoint now) {
  const std::string& volume = shelf.served->name;
  const std::string holder = printable(shelf.claim.holder());
  switch (shelf.claim.evaluate(ask, now)) {
    case Claim::Decision::kGranted: return true;
    case Claim::Decision::kWait: wake_by(shelf.claim.kept_until()); return false;
    case Claim::Decision::kHeld:
      return fail(
          Errc::kBusy,
          "volume {} is being written by {} {}; stop that writer, or take over with --force",
          volume, holder, sessions_.at(shelf.claim.session()).whereabouts);
    case Claim::Decision::kUnrecorded:
      return fail(Errc::kFenced,
                  "the target has lost its record of volume {}'s writers, and cannot know that no "
                  "other has had it; keep its state folder, and restart this client",
                  volume);
    case Claim::Decision::kSuperseded: break;
  }
  return fail(Errc::kFenced, "{} has taken volume {} over",
              holder.empty() ? "another writer" : holder, volume);
}

bool Registry::excludes(const Session& newer, const Session& older) {
  return &newer != &older &&
         (newer.holder == older.holder || (newer.generation != 0 && older.generation != 0));
}

void Registry::fence(Session& session, const std::string& by) {
  close(session);
  if (!session.link) return;
  dismiss(*session.link, clients_.at(*session.link),
          fmt::format("fenced by a new session of {}", printable(by)));
}

Applicant Registry::applicant_of(const Client& client) {
  const Control& request = *client.pending;
  return {holder_of(client.peer.key_name, request.text), *request.body_as<Attach>(),
          request.appended_to<Attach, protocol::AttachTerms>()};
}

CacheEpoch Registry::epoch_of(const Shelf& shelf) const {
  // A cluster's volume has no cache on this host.
  if (shelf.served->volume->cluster() != nullptr) return {};
  return {options_.boot, shelf.served->failed_syncs()};
}

void Registry::begin_session(ConnectionId link, Client& client, const Claim::Request* claim,
                             const Succession& succession) {
  const auto [holder, attach, terms] = applicant_of(client);
  const bool paused = claim != nullptr && terms && terms->note.position != 0;
  Shelf& shelf = *client.shelf;
  client.session = effects_.new_session_id();
  client.attach_by.reset();
  Session& session =
      sessions_[client.session] = {.id = client.session,
                                   .shelf = &shelf,
                                   .peer = client.peer,
                                   .initiator = client.pending->text,
                                   .holder = holder,
                                   .whereabouts = whereabouts_of(terms, client.peer.address),
                                   .instance = attach.instance,
                                   .writable = (attach.flags & Attach::kWrite) != 0 && !paused,
                                   .generation = 0,
                                   .link = link,
                                   .inherited = succession.inherited};
  if ((attach.flags & Attach::kWrite) != 0 && shelf.served->volume->cluster() == nullptr) {
    if (session.writable) shelf.history.stamp = 0;
    if (shelf.history.record == 0) shelf.history.record = effects_.new_session_id();
    shelf.save_wanted = true;
  }
  if (claim != nullptr) {
    shelf.claim.grant(*claim, session.id);
    shelf.claimed_on = client.serial;
    shelf.history.set_writer(succession.note, attach.instance);
    session.generation = shelf.claim.generation();
  }
  for (Session* older : shelf.sessions) {
    if (excludes(session, *older)) fence(*older, session.holder);
  }
  shelf.sessions.push_back(&session);
}

Result<bool> Registry::open_session(ConnectionId link, Client& client, TimePoint now) {
  FARBLOCK_TRY(check_attach(client));
  const Applicant applicant = applicant_of(client);
  FARBLOCK_TRY(check_order(client, applicant.holder));
  FARBLOCK_TRY(check_room(client, applicant.holder));
  Shelf& shelf = *client.shelf;
  if (!needs_claim(applicant.attach, *shelf.served)) {
    Succession succession;
    if ((applicant.attach.flags & Attach::kWrite) != 0 && applicant.terms) {
      succession.inherited =
          shelf.shared_notes.inherit(applicant.holder, *applicant.terms, epoch_of(shelf));
    }
    begin_session(link, client, nullptr, succession);
    return true;
  }
  if (shelf.served->volume->cluster() != nullptr) {
    ask_cluster(link, client);
    return false;
  }
  const auto succession = judge_succession(
      applicant, {shelf.claim.holder(), shelf.history, mark_of(shelf)}, epoch_of(shelf));
  if (!succession) return fail(succession.error(), "volume {}", shelf.served->name);
  const bool force = (applicant.attach.flags & Attach::kForce) != 0;
  const Claim::Request ask{applicant.holder, applicant.attach.generation,
                           force || succession->continues_paused};
  auto granted = judge(shelf, ask, now);
  if (granted && *granted) begin_session(link, client, &ask, *succession);
  return granted;
}

Registry::Outcome Registry::attach(ConnectionId link, Client& client, TimePoint now) {
  if (client.session == 0) {
    const Result<bool> opened = open_session(link, client, now);
    if (!opened) return fail(opened.error());
    if (!*opened) return std::nullopt;
  }
  const Session& session = sessions_.at(client.session);
  Shelf& shelf = *session.shelf;
  const ExportedVolume& served = *shelf.served;
  const bool fenced = std::none_of(
      shelf.sessions.begin(), shelf.sessions.end(),
      [&](const Session* other) { return excludes(session, *other) && other->queues != 0; });
  const bool wants_to_write = session.writable || session.generation != 0;
  if (!fenced || needs_saved_state(session) || (wants_to_write && is_saving_history(shelf))) {
    return std::nullopt;
  }

  log(options_.log, LogLevel::kInfo, "attached {} ({}) to volume {} for {}",
      printable(session.holder), client.peer.address, served.name,
      session.generation != 0 ? fmt::format("writing, generation {}{}", session.generation,
                                            session.writable ? "" : ", paused")
      : session.writable      ? "writing, shared"
                              : "reading");
  ++shelf.attaches;
  const bool again = (client.pending->body_as<Attach>()->flags & Attach::kAgain) != 0;
  if (!std::exchange(client.has_attached, true) && again) ++shelf.reconnects;
  client.expected = protocol::Step::kDrain;
  const CacheEpoch epoch = epoch_of(shelf);
  Control reply;
  reply.set_body(
      protocol::Attached{session.id, session.generation, epoch.boot, epoch.failed_syncs});
  reply.append_to_body(protocol::Inheritance{shelf.history.record, session.inherited});
  return reply;
}

}  // namespace farblock::target
