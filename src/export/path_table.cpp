#include "export/path_table.h"

#include <algorithm>

#include "export/flush_ledger.h"
#include "os/error.h"

namespace farblock::exports {
namespace {

Verdict protected_because(std::string why) { return {Role::kProtected, 0, std::move(why)}; }

Failure outdated_standby(const ExportState& state) {
  return fail(Errc::kFenced, "volume {} has been claimed since this path attached",
              state.exported->name);
}

std::string role_in_words(const Session& session) {
  if (session.path->role == Role::kStandby) return "as a standby path";
  if (session.generation == 0) return "for writing, shared";
  return fmt::format("for writing, generation {}", session.generation);
}

}  // namespace

PathTable::Outcome PathTable::attach(Client& client, const PathRequest& request, TimePoint now) {
  if (client.session == nullptr) FARBLOCK_TRY(try_to_attach(client, request, now));
  if (client.session == nullptr) return SessionTable::wait_for_change(client);
  return answer_when_safe(client);
}

Result<> PathTable::try_to_attach(Client& client, const PathRequest& request, TimePoint now) {
  const ExportState& state = *client.state;
  const std::string holder = holder_of(client.peer.key_name, request.initiator);
  FARBLOCK_TRY(check_path(client, holder, request.path));
  if (!client.expects_other_volume && !request.alias.empty() &&
      !state.exported->state_folder.empty()) {
    if (!state.busy && state.confirmations.empty()) {
      look_up_alias(client, {request.alias, holder, request.path});
    }
    return {};
  }
  if (const auto verdict = judge(client, holder, now)) begin_session(client, holder, *verdict);
  return {};
}

Result<> PathTable::check_path(const Client& client, const std::string& holder,
                               const std::string& path) {
  std::size_t replaced = 0;
  for (const Session* other : client.state->sessions.paths(holder)) {
    if (other->path->name != path) continue;
    // A request can arrive after its client has given its connection up and attached on another.
    if (other->connection_serial > client.serial) {
      return fail(Errc::kBusy, "{} has attached on a later connection", printable(holder));
    }
    ++replaced;
  }
  return table_.check_limits(client, replaced);
}

void PathTable::look_up_alias(Client& client, const AliasUse& use) {
  client.awaits_job = true;
  const auto check = [use](const ExportedVolume& exported) {
    return check_alias(exported.state_folder, use, exported.volume->info().identity);
  };
  volumes_.run_job(*client.state, check, [this, id = client.id](const Result<bool>& other) {
    Client* const asker = table_.wake(id);
    if (asker == nullptr) return;
    asker->awaits_job = false;
    if (!other) return table_.complete(*asker, fail(other.error()));
    asker->expects_other_volume = *other;
  });
}

std::optional<Verdict> PathTable::judge(Client& client, const std::string& holder, TimePoint now) {
  ExportState& state = *client.state;
  if (state.info().read_only) return protected_because("the volume is read-only");
  if (table_.right_of(client, state) != Right::kWrite) {
    return protected_because("its key may only read the volume");
  }
  if (!state.flushes.has_room_for(holder)) {
    return protected_because(fmt::format("the volume has {} such writers; disconnect one of them",
                                         FlushRecords::kMaxClients));
  }
  const bool in_cluster = state.cluster_lock() != nullptr && !state.info().shared;
  // Until the drop, the cluster takes a writer that has left for one that is still there.
  if (in_cluster && (state.busy || state.owes_drop())) return std::nullopt;

  const std::string& path = std::get<PathRequest>(*client.request).path;
  const auto writes_elsewhere = [&](const Session* other) {
    return other->writable && other->open && other->path->name != path;
  };
  const std::vector<Session*> others = state.sessions.paths(holder);
  if (const auto active = std::ranges::find_if(others, writes_elsewhere); active != others.end()) {
    // What a standby reads is the client's only once the claim is saved and its rivals are gone.
    if (!(*active)->attached) return std::nullopt;
    return Verdict{Role::kStandby, state.claim.generation()};
  }
  if (state.info().shared) return Verdict{Role::kActive};
  if (in_cluster) {
    ask_cluster(client, holder, now);
    return std::nullopt;
  }
  const std::uint64_t since =
      state.history.superseded_since(holder, state.claim.holder(), state.standing_of(holder));
  if (since != 0) return superseded_verdict(since);
  const Result<bool> granted = state.evaluate({holder, 0, false}, now);
  if (!granted) return held_verdict(granted.error());
  if (*granted) return Verdict{Role::kActive};
  table_.due_.add(client.id, state.claim.kept_until());
  return std::nullopt;
}

void PathTable::ask_cluster(Client& client, const std::string& holder, TimePoint now) {
  ExportState& state = *client.state;
  client.awaits_job = true;
  const PathClaim request{holder, whereabouts_of({}, client.peer.address),
                          client.session != nullptr ? client.session->path->generation : 0,
                          state.standing_of(holder), state.has_just_started(now)};
  const auto take = [request](ExportedVolume& exported) {
    return take_cluster_path(*exported.volume->cluster_lock(), request);
  };
  volumes_.run_job(state, take, [this, &state, id = client.id, holder](const auto& answer) {
    on_cluster_answer(state, id, holder, answer);
  });
}

void PathTable::on_cluster_answer(ExportState& state, ConnectionId id, const std::string& holder,
                                  const Result<ClusterVerdict>& answer) {
  Client* const client = table_.wake(id);
  if (client != nullptr) client->awaits_job = false;
  if (state.lost) return;
  const bool granted = answer && answer->verdict.role == Role::kActive;
  if (granted) state.adopt_cluster_grant(answer->history, table_.effects_);
  if (client == nullptr) {
    if (granted) table_.abandon_grant(state, {holder, answer->verdict.generation, false});
    return;
  }
  if (!answer) {
    return table_.complete(*client, fail(Errc::kRefused, "volume {}: {}", state.exported->name,
                                         answer.error().message));
  }
  if (client->session == nullptr) return begin_session(*client, holder, answer->verdict);
  if (granted) return activate(*client, answer->verdict.generation);
  // The record does not show this if the client had released the claim through another target.
  if (answer->verdict.generation != 0) {
    state.change_standing(holder).superseded_since = answer->verdict.generation;
  }
  table_.complete(*client, outdated_standby(state));
}

void PathTable::begin_session(Client& client, const std::string& holder, const Verdict& verdict) {
  const PathRequest& request = std::get<PathRequest>(*client.request);
  ExportState& state = *client.state;
  const bool may_write = verdict.role != Role::kProtected;
  SessionPath path{request.path,
                   may_write ? Role::kStandby : Role::kProtected,
                   verdict.generation,
                   verdict.why_protected,
                   client.expects_other_volume.value_or(false) ? request.alias : "",
                   may_write && state.has_cache() ? state.flushes.open(holder, state.epoch())
                                                  : state.flushes.find(holder)};
  const Session& session =
      table_.add_session(client, {.id = table_.effects_.random_id(),
                                  .initiator = request.initiator,
                                  .whereabouts = whereabouts_of({}, client.peer.address),
                                  .path = std::move(path)});
  bool is_reconnect = verdict.role == Role::kActive && state.history.stateless &&
                      state.claim.claimed() && state.claim.holder() == holder;
  for (Session* other : state.sessions.paths(holder)) {
    if (other == &session || other->path->name != request.path) continue;
    table_.fence(*other, holder);
    is_reconnect = true;
  }
  if (is_reconnect) ++state.reconnects;
  if (verdict.role == Role::kActive) activate(client, verdict.generation);
}

void PathTable::activate(Client& client, std::uint64_t generation) {
  Session& session = *client.session;
  ExportState& state = *client.state;
  const bool shared = state.info().shared;
  state.record_writer(true, table_.effects_);
  if (!shared) {
    state.grant({session.holder, generation, false}, session);
    // With no note at all, it would pass for a bridge whose guest a migrated one may continue.
    state.history.set_writer(block::WriterNote{}, 0);
  }
  state.sessions.activate(session, shared ? 0 : state.claim.generation());
  session.attached = false;
  if (state.has_cache()) {
    state.flushes.start_writing(session.holder);
    state.record_flushes();
  }
  table_.fence_rivals(session);
  volumes_.changed(state);
}

PathTable::Outcome PathTable::take_over(Client& client, TimePoint now) {
  const Session* const session = client.session;
  ExportState& state = *client.state;
  if (session == nullptr || session->path->role == Role::kProtected || !session->open) {
    return Result<ControlReply>(fail(Errc::kFenced, "this path is no standby"));
  }
  if (session->path->role == Role::kStandby) {
    if (state.cluster_lock() != nullptr && !state.info().shared) {
      if (!state.busy && !state.owes_drop()) ask_cluster(client, session->holder, now);
      return SessionTable::wait_for_change(client);
    }
    // Every grant ends the standbys on this target, so this one has seen none.
    activate(client, 0);
  }
  return answer_when_safe(client);
}

PathTable::Outcome PathTable::answer_when_safe(Client& client) {
  Session& session = *client.session;
  ExportState& state = *client.state;
  const SessionPath& path = *session.path;
  if (path.role == Role::kActive) {
    if (state.sessions.has_fenced_queues(session)) return std::nullopt;
    if (state.awaits_save(session)) return SessionTable::wait_for_change(client);
  }
  const bool is_new = !std::exchange(client.has_attached, true);
  if (is_new) ++state.attaches;
  if (path.role == Role::kProtected) {
    log(log_, state.info().read_only ? LogLevel::kInfo : LogLevel::kWarning,
        "attached {} ({}) to volume {} write-protected: {}", printable(session.holder),
        client.peer.address, state.exported->name, path.why_protected);
  } else {
    log(log_, LogLevel::kInfo, "{} {} ({}) to volume {} {}", is_new ? "attached" : "reattached",
        printable(session.holder), client.peer.address, state.exported->name,
        role_in_words(session));
  }
  session.attached = true;
  volumes_.changed(state);  // Its other paths may be waiting.
  return ControlReply(
      PathAttached{session.id, path.role, path.why_protected, !path.unconfirmed_alias.empty()});
}

PathTable::Outcome PathTable::leave(Client& client, TimePoint now) {
  if (client.state == nullptr) return ControlReply();
  ExportState& state = *client.state;
  if (client.session != nullptr) {
    table_.close_queues(*client.session);
    if (client.session->queues != 0) return std::nullopt;
    end_in_order(client, now);
  }
  // The next writer may come through another target, as soon as this one has its answer.
  if (state.flushes.awaits_flush(client.left_as, state.epoch()) ||
      state.saver.is_pending(state.present()) || state.owes_drop()) {
    return SessionTable::wait_for_change(client);
  }
  table_.select(client, nullptr);
  return ControlReply();
}

void PathTable::end_in_order(Client& client, TimePoint now) {
  ExportState& state = *client.state;
  const Session& session = *client.session;
  const std::string& holder = client.left_as = session.holder;
  log(log_, LogLevel::kInfo, "detached {} ({}) from volume {}", printable(holder),
      client.peer.address, state.exported->name);
  if (session.path->flushes) session.path->flushes->confirm_session(session.id);
  state.lose_claim(session, now);
  // On its other paths the client goes on with what it has cached.
  if (state.sessions.paths(holder).size() == 1 && table_.right_of(client, state) == Right::kWrite) {
    state.record_leave(session, table_.effects_);
  }
  table_.end_session(client);
}

}  // namespace farblock::exports
