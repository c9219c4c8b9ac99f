// The part of SessionTable that begins, fences and ends sessions.
#include "export/session_table.h"
#include "export/session_views.h"
#include "os/error.h"

namespace farblock::exports {

SessionTable::Outcome SessionTable::step(Client& client, const AttachRequest& request,
                                         TimePoint now) {
  if (client.session == nullptr) FARBLOCK_TRY(try_to_attach(client, request, now));
  if (client.session == nullptr) return wait_for_change(client);
  Session& session = *client.session;
  ExportState& state = *client.state;
  if (request.snapshot) {
    const Result<bool> has_view = views_->open(session);
    if (!has_view) end_session(client);
    FARBLOCK_TRY(has_view);
    if (!*has_view) return std::nullopt;
  }
  if (state.sessions.has_fenced_queues(session)) return std::nullopt;
  if (state.awaits_save(session)) return wait_for_change(client);

  log(options_.log, LogLevel::kInfo, "attached {} ({}) to volume {} for {}",
      printable(session.holder), client.peer.address, state.exported->name,
      session.generation != 0 ? fmt::format("writing, generation {}{}", session.generation,
                                            session.writable ? "" : ", paused")
      : session.writable      ? "writing, shared"
      : request.snapshot      ? "reading a snapshot"
                              : "reading");
  ++state.attaches;
  if (!std::exchange(client.has_attached, true) && request.again) ++state.reconnects;
  session.attached = true;
  return ControlReply(Attached{session.id, session.generation, state.epoch(), state.history.record,
                               session.inherited,
                               session.view ? std::optional<Moment>(*session.view) : std::nullopt});
}

// Succeeds without beginning a session if the request has to wait.
Result<> SessionTable::try_to_attach(Client& client, const AttachRequest& request, TimePoint now) {
  ExportState& state = *client.state;
  const std::string& name = state.exported->name;
  if (request.write && state.info().read_only) {
    return fail(Errc::kReadOnly, "volume {} is read-only; open it for reading only", name);
  }
  if (request.write && right_of(client, state) != Right::kWrite) {
    return fail(Errc::kAccessDenied,
                "this key may only read volume {}; open it for reading only, or add the key to its "
                "writers",
                name);
  }
  const std::string holder = holder_of(client.peer.key_name, request.initiator);
  FARBLOCK_TRY(state.check_order(holder, request, client.serial));
  // A holder that comes back replaces its own sessions.
  FARBLOCK_TRY(check_limits(client, state.sessions.connected(holder).size()));
  if (!state.needs_claim(request)) {
    Succession succession;
    if (request.write && request.conditions) {
      succession.inherited = state.shared_notes.inherit(holder, *request.conditions, state.epoch());
    }
    begin_session(client, nullptr, succession);
    return {};
  }
  if (state.cluster_lock() != nullptr) {
    // Until the drop, the cluster takes a writer that has left for one that is still there.
    if (!state.busy && !state.owes_drop()) ask_cluster(client, request, holder, now);
    return {};
  }
  const auto succession = check_succession(
      holder, request, {state.claim.holder(), state.history, state.mark()}, state.epoch());
  if (!succession) return fail(succession.error(), "volume {}", name);
  const Claim::Request claim{holder, request.generation,
                             request.force || succession->continues_paused};
  const Result<bool> granted = state.evaluate(claim, now);
  FARBLOCK_TRY(granted);
  if (*granted) {
    begin_session(client, &claim, *succession);
  } else {
    due_.add(client.id, state.claim.kept_until());
  }
  return {};
}

Result<> SessionTable::check_limits(const Client& client, std::size_t replaced) const {
  const auto of_key = connected_by_key_.find(client.peer.key_name);
  const std::size_t with_key = of_key == connected_by_key_.end() ? 0 : of_key->second;
  if (volumes_.acl.has_several_names && with_key >= options_.max_sessions_per_key + replaced) {
    return fail(Errc::kNoResources, "one key has at most {} sessions; close some of its disks",
                options_.max_sessions_per_key);
  }
  if (connected_ - replaced < options_.max_sessions) return {};
  return fail(Errc::kNoResources, "a target has at most {} sessions; use another target",
              options_.max_sessions);
}

void SessionTable::ask_cluster(Client& client, const AttachRequest& request,
                               const std::string& holder, TimePoint now) {
  ExportState& state = *client.state;
  client.awaits_job = true;
  const History history{.stamp = request.paused() ? effects_.random_id() : 0,
                        .whereabouts = whereabouts_of(request, client.peer.address)};
  const auto take = [=, mark = state.mark(),
                     started = state.has_just_started(now)](ExportedVolume& exported) {
    return take_cluster_claim(*exported.volume->cluster_lock(), holder, request, mark, history,
                              started);
  };
  volumes_.run_job(state, take, [this, &state, id = client.id, holder](const auto& grant) {
    on_cluster_answer(state, id, holder, grant);
  });
}

void SessionTable::on_cluster_answer(ExportState& state, ConnectionId id, const std::string& holder,
                                     const Result<ClusterGrant>& grant) {
  Client* const client = wake(id);
  if (client != nullptr) client->awaits_job = false;
  if (state.lost || (!grant && client == nullptr)) return;
  if (!grant) {
    const auto& [code, cause] = grant.error();
    const bool is_final = code == Errc::kBusy || code == Errc::kFenced || code == Errc::kDataLost;
    return complete(*client, fail(is_final ? code : Errc::kRefused, "volume {}: {}",
                                  state.exported->name, cause));
  }
  state.adopt_cluster_grant(grant->history, effects_);
  const Claim::Request granted{holder, grant->generation, false};
  if (client != nullptr) {
    const Result<> in_order =
        state.check_order(holder, std::get<AttachRequest>(*client->request), client->serial);
    if (in_order) return begin_session(*client, &granted, grant->succession);
    complete(*client, fail(in_order.error()));
  }
  abandon_grant(state, granted);
}

// The earlier writer has lost the claim all the same.
void SessionTable::abandon_grant(ExportState& state, const Claim::Request& granted) {
  state.claim.grant(granted, 0);
  for (Session* session : state.sessions.claimants()) fence(*session, granted.name);
  for (Session* session : state.sessions.standbys()) fence(*session, granted.name);
}

void SessionTable::begin_session(Client& client, const Claim::Request* claim,
                                 const Succession& succession) {
  const AttachRequest& request = std::get<AttachRequest>(*client.request);
  ExportState& state = *client.state;
  Session session{.id = effects_.random_id(),
                  .connection_serial = client.serial,
                  .initiator = request.initiator,
                  .whereabouts = whereabouts_of(request, client.peer.address),
                  .instance = request.instance,
                  .writable = request.write && (claim == nullptr || !request.paused()),
                  .inherited = succession.inherited};
  if (request.write) state.record_writer(session.writable, effects_);
  if (claim != nullptr) {
    state.grant(*claim, session);
    state.history.set_writer(succession.note, request.instance);
    session.generation = state.claim.generation();
  }
  fence_rivals(add_session(client, std::move(session)));
}

Session& SessionTable::add_session(Client& client, Session session) {
  session.number = ++last_serial_;
  session.state = client.state;
  session.connection = client.id;
  session.connection_serial = client.serial;
  session.peer = client.peer;
  session.holder = holder_of(client.peer.key_name, session.initiator);
  Session& added = client.state->sessions.add(std::move(session));
  sessions_[added.id] = client.session = &added;
  client.attach_by.reset();
  ++connected_;
  ++connected_by_key_[client.peer.key_name];
  volumes_.changed(*client.state);
  return added;
}

void SessionTable::fence_rivals(const Session& session) {
  VolumeSessions& all = session.state->sessions;
  for (Session* rival : all.rivals(session)) fence(*rival, session.holder);
  if (session.generation == 0) return;
  // A write that reaches one of them from now on may be older than this session's.
  for (Session* standby : all.standbys()) fence(*standby, session.holder);
}

void SessionTable::fence(Session& session, const std::string& by) {
  close_queues(session);
  if (!session.connection) return;
  evict(*session.connection, fmt::format("fenced by a new session of {}", printable(by)));
}

void SessionTable::close_queues(Session& session) {
  if (std::exchange(session.open, false) && session.queues != 0) effects_.close_queues(session.id);
}

void SessionTable::end_session(Client& client) {
  Session& session = *std::exchange(client.session, nullptr);
  session.connection.reset();
  --connected_;
  if (--connected_by_key_[client.peer.key_name] == 0) connected_by_key_.erase(client.peer.key_name);
  close_queues(session);
  erase_if_over(session);
}

void SessionTable::erase_if_over(Session& session) {
  volumes_.changed(*session.state);
  if (session.connection || session.queues != 0 || session.jobs != 0) return;
  if (views_->retire(session)) return;
  if (session.path && session.path->flushes) {
    FlushRecords& flushes = session.state->flushes;
    if (session.path->role != Role::kProtected) flushes.close(session.holder, session.writable);
    session.state->record_flushes();
  }
  sessions_.erase(session.id);
  session.state->sessions.erase(session);
  effects_.session_over();
}

void SessionTable::run_job(Session& session, Effects::Job job) {
  ++session.jobs;
  effects_.run([this, &session, work = std::move(job)]() -> Effects::Completion {
    return [this, &session, done = work()] {
      done();
      --session.jobs;
      if (session.connection) wake(*session.connection);
      erase_if_over(session);
    };
  });
}

SessionTable::Outcome SessionTable::step(Client& client, const DrainRequest& /*request*/,
                                         TimePoint /*now*/) {
  close_queues(*client.session);
  return client.session->queues == 0 ? Outcome(ControlReply()) : std::nullopt;
}

SessionTable::Outcome SessionTable::step(Client& client, const DetachRequest& request,
                                         TimePoint now) {
  ExportState& state = *client.state;
  if (Session* session = client.session) {
    // The client may delete the volume as soon as it has its answer.
    views_->close(*session);
    if (session->jobs != 0) return std::nullopt;
    log(options_.log, LogLevel::kInfo, "detached {} from volume {}", printable(session->holder),
        state.exported->name);
    state.record_detach(*session, request, state.epoch(), effects_, now);
    end_session(client);
  }
  // The next writer may come through another target, as soon as this one has its answer.
  if (state.claimed_on == client.serial && state.owes_drop()) return wait_for_change(client);
  select(client, nullptr);
  if (client.lasting_mark) wake(client.id);  // It can no longer wait for its turn.
  return ControlReply();
}

}  // namespace farblock::exports
