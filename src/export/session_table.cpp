#include "export/session_table.h"

#include <algorithm>

#include "export/path_table.h"
#include "os/error.h"
#include "os/text/units.h"

namespace farblock::exports {

SessionTable::SessionTable(Options options, ExportTable& volumes, Effects& effects)
    : options_(std::move(options)),
      volumes_(volumes),
      effects_(effects),
      paths_(std::make_unique<PathTable>(*this)) {
  volumes_.boot = options_.boot;
}

SessionTable::~SessionTable() = default;

void SessionTable::set_acl(Acl acl) {
  volumes_.set_acl(std::move(acl));
  for (const auto& [id, client] : clients_) {
    const Session* session = client.session;
    const bool writes =
        client.awaits_job ||
        (session != nullptr && (session->writable || session->generation != 0 ||
                                (session->path && session->path->role == Role::kStandby)));
    if (client.state != nullptr &&
        right_of(client, *client.state) < (writes ? Right::kWrite : Right::kRead)) {
      evict(id, "its key has lost the right to that");
    }
  }
}

void SessionTable::stop() {
  volumes_.stopping = true;
  for (const auto& [id, client] : clients_) due_.add(id);
}

void SessionTable::connect(ConnectionId id, Peer peer, FrontEnd& front_end) {
  clients_[id] = {id, std::move(peer), &front_end, ++last_serial_};
  due_.add(id);
}

SessionTable::Client* SessionTable::wake(ConnectionId id) {
  const auto found = clients_.find(id);
  if (found == clients_.end() || found->second.gone) return nullptr;
  due_.add(id);
  return &found->second;
}

void SessionTable::disconnect(ConnectionId id, std::string why) {
  if (Client* client = wake(id)) client->gone = std::move(why);
}

void SessionTable::evict(ConnectionId id, std::string why) {
  Client* client = wake(id);
  if (client == nullptr) return;
  client->gone = std::move(why);
  client->front_end->on_evicted(id);
}

Result<VolumeView> SessionTable::query(ConnectionId id, const std::string& name) {
  Client& client = *wake(id);
  const auto state = volumes_.find(client.peer, name);
  FARBLOCK_TRY(state);
  select(client, *state);
  return describe(client);
}

void SessionTable::list(ConnectionId id, const std::string& after,
                        const std::function<bool(const VolumeView&)>& visit) {
  Client& client = *wake(id);
  client.attach_by.reset();  // Listing is a reason to stay without attaching.
  volumes_.list(client.peer, after,
                [&](const ExportState& state) { return visit(view_of(client, state)); });
}

void SessionTable::submit(ConnectionId id, ControlRequest request) {
  wake(id)->request = std::move(request);
}

void SessionTable::request_mark(ConnectionId id, bool lasting) { wake(id)->lasting_mark = lasting; }

void SessionTable::confirm_volume(ConnectionId id) {
  const Client* const client = wake(id);
  Session* const session = client != nullptr ? client->session : nullptr;
  if (session == nullptr || !session->path || session->path->unconfirmed_alias.empty()) return;
  client->state->confirmations.push_back(
      {std::exchange(session->path->unconfirmed_alias, {}), session->holder, session->path->name});
  volumes_.changed(*client->state);
}

std::optional<ConnectionId> SessionTable::connection_of(std::uint64_t session) const {
  const auto found = sessions_.find(session);
  return found == sessions_.end() ? std::nullopt : found->second->connection;
}

Result<QueueGrant> SessionTable::open_queue(std::uint64_t session_id, std::uint32_t max_queues) {
  const auto found = sessions_.find(session_id);
  if (volumes_.stopping || found == sessions_.end() || !found->second->open) {
    return fail(Errc::kDisconnected, "its session has ended or never began");
  }
  Session& session = *found->second;
  if (session.queues == max_queues) {
    return fail(Errc::kNoResources, "a session has at most {} queues", max_queues);
  }
  ++session.queues;
  return QueueGrant{session_id, session.state->exported.get(),
                    session.writable && (session.attached || !session.path),
                    printable(session.holder), session.path ? session.path->flushes : nullptr};
}

void SessionTable::on_queue_closed(std::uint64_t session_id) {
  Session& session = *sessions_.at(session_id);
  if (--session.queues != 0) return;
  if (session.connection) wake(*session.connection);
  for (const Session* rival : session.state->sessions.rivals(session)) {
    if (rival->connection) wake(*rival->connection);
  }
  erase_if_over(session);
}

TimePoint SessionTable::advance(TimePoint now) {
  service_clients(now);
  while (ExportState* state = volumes_.take_due(now)) {
    // Clients go first, so that the next save has their changes and does not hold them up.
    service_volume(*state, now);
    volumes_.service(*state, now);
  }
  return std::min(due_.next(), volumes_.next_deadline());
}

void SessionTable::service_volume(ExportState& state, TimePoint now) {
  const std::optional<Error> save_error = std::exchange(state.save_error, std::nullopt);
  const std::uint64_t size_bytes = state.exported->size().size_bytes;
  const bool grown = std::exchange(state.announced_size_bytes, size_bytes) != size_bytes;
  // Only these rare events concern all of the volume's clients.
  if (state.release || state.lost || save_error || grown) {
    for (const ConnectionId id : state.clients) {
      if (state.release) evict(id, "the volume was removed");
      if (state.lost) evict(id, "the target has lost the volume");
      Client* client = wake(id);
      const Session* session = client != nullptr && save_error ? client->session : nullptr;
      if (session == nullptr || session->attached || !state.needs_saved_state(*session)) continue;
      complete(*client, fail(*save_error, "cannot record the claim"));
      // A stateless client may have had the claim before, and still has its cache.
      if (session->path) state.claim.lose(session->id, now);
      state.claim.release(session->id);
      end_session(*client);
    }
  }
  for (const ConnectionId id : std::exchange(state.waiters, {})) wake(id);
  service_clients(now);
  while (!state.busy && !state.mark_waiters.empty()) {
    wake(state.mark_waiters.extract(state.mark_waiters.begin()).value());
    service_clients(now);
  }
}

void SessionTable::service_clients(TimePoint now) {
  while (const auto id = due_.take(now)) {
    Client& client = clients_.at(*id);
    if (!client.gone) {
      service(client, now);
      continue;
    }
    if (const Session* session = client.session) {
      const bool paused = session->generation != 0 && !session->writable;
      log(options_.log, volumes_.stopping || paused ? LogLevel::kInfo : LogLevel::kWarning,
          "ended the session of {} on volume {}: {}", printable(session->holder),
          client.state->exported->name, *client.gone);
      client.state->lose_claim(*session, now);
      end_session(client);
    }
    select(client, nullptr);
    clients_.erase(*id);
  }
}

void SessionTable::service(Client& client, TimePoint now) {
  if (volumes_.stopping && (client.session == nullptr || client.session->queues == 0)) {
    return evict(client.id, "the target is stopping");
  }
  if (client.lasting_mark) read_mark(client);
  if (client.awaits_job) return;
  if (client.request) {
    const Outcome outcome = std::visit(
        [&](const auto& request) { return step(client, request, now); }, *client.request);
    if (!outcome) return;
    complete(client, *outcome);
  }
  if (client.session != nullptr) {
    const bool grown = client.told_size_bytes != client.state->exported->size().size_bytes;
    if (grown && client.session->open) client.front_end->on_grown(client.id, describe(client));
    return;
  }
  if (!client.attach_by) client.attach_by = after(now, options_.attach_timeout);
  if (now < *client.attach_by) return due_.add(client.id, *client.attach_by);
  log(options_.log, LogLevel::kWarning, "hung up on {}: it did not attach within {:g} s",
      client.peer.address, in_seconds(options_.attach_timeout));
  evict(client.id, "it did not attach");
}

void SessionTable::complete(Client& client, const Result<ControlReply>& reply) {
  client.request.reset();
  client.front_end->on_reply(client.id, reply);
}

SessionTable::Outcome SessionTable::wait_for_change(Client& client) {
  client.state->waiters.insert(client.id);
  return std::nullopt;
}

void SessionTable::select(Client& client, ExportState* state) {
  if (client.state != nullptr) client.state->clients.erase(client.id);
  client.state = state;
  if (state != nullptr) state->clients.insert(client.id);
}

Right SessionTable::right_of(const Client& client, const ExportState& state) const {
  return volumes_.right_of(client.peer, state.exported->name);
}

VolumeView SessionTable::view_of(const Client& client, const ExportState& state) const {
  return {state.exported.get(), state.exported->size().size_bytes,
          state.info().read_only || right_of(client, state) != Right::kWrite};
}

VolumeView SessionTable::describe(Client& client) const {
  const VolumeView view = view_of(client, *client.state);
  client.told_size_bytes = view.size_bytes;
  return view;
}

SessionTable::Outcome SessionTable::step(Client& client, const AttachRequest& request,
                                         TimePoint now) {
  if (client.session == nullptr) FARBLOCK_TRY(try_to_attach(client, request, now));
  if (client.session == nullptr) return wait_for_change(client);
  Session& session = *client.session;
  ExportState& state = *client.state;
  if (state.sessions.has_fenced_queues(session)) return std::nullopt;
  if (state.awaits_save(session)) return wait_for_change(client);

  log(options_.log, LogLevel::kInfo, "attached {} ({}) to volume {} for {}",
      printable(session.holder), client.peer.address, state.exported->name,
      session.generation != 0 ? fmt::format("writing, generation {}{}", session.generation,
                                            session.writable ? "" : ", paused")
      : session.writable      ? "writing, shared"
                              : "reading");
  ++state.attaches;
  if (!std::exchange(client.has_attached, true) && request.again) ++state.reconnects;
  session.attached = true;
  return ControlReply(Attached{session.id, session.generation, state.epoch(), state.history.record,
                               session.inherited});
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
  if (session.connection || session.queues != 0) return;
  if (session.path && session.path->flushes) {
    FlushRecords& flushes = session.state->flushes;
    if (session.path->role != Role::kProtected) flushes.close(session.holder, session.writable);
    session.state->record_flushes();
  }
  sessions_.erase(session.id);
  session.state->sessions.erase(session);
  effects_.session_over();
}

SessionTable::Outcome SessionTable::step(Client& client, const DrainRequest& /*request*/,
                                         TimePoint /*now*/) {
  close_queues(*client.session);
  return client.session->queues == 0 ? Outcome(ControlReply()) : std::nullopt;
}

SessionTable::Outcome SessionTable::step(Client& client, const DetachRequest& request,
                                         TimePoint now) {
  ExportState& state = *client.state;
  if (const Session* session = client.session) {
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

SessionTable::Outcome SessionTable::step(Client& client, const ResizeRequest& request,
                                         TimePoint /*now*/) {
  ExportState& state = *client.state;
  if (right_of(client, state) != Right::kWrite) {
    return fail(Errc::kAccessDenied, "this key may only read volume {}; resize it with a writer's",
                state.exported->name);
  }
  if (state.busy) return wait_for_change(client);
  client.awaits_job = true;
  const auto grow = [request](ExportedVolume& exported) -> Result<> {
    FARBLOCK_TRY(exported.volume->grow(request.size_bytes));
    return exported.update_size();
  };
  volumes_.run_job(state, grow, [this, &state, id = client.id](const Result<>& outcome) {
    const ExportedVolume& exported = *state.exported;
    Client* const asker = wake(id);
    if (outcome) {
      log(options_.log, LogLevel::kInfo, "{} resized volume {} to {}",
          asker == nullptr ? "a client that has left"
                           : printable(holder_of(asker->peer.key_name, asker->peer.address)),
          exported.name, format_size(exported.size().size_bytes));
    }
    if (asker == nullptr) return;
    asker->awaits_job = false;
    if (!outcome) return complete(*asker, fail(outcome.error(), "volume {}", exported.name));
    asker->attach_by.reset();  // Resizing is a reason to stay without attaching.
    complete(*asker, ControlReply(describe(*asker)));
  });
  return std::nullopt;
}

SessionTable::Outcome SessionTable::step(Client& client, const PathRequest& request,
                                         TimePoint now) {
  return paths_->attach(client, request, now);
}

SessionTable::Outcome SessionTable::step(Client& client, const TakeOverRequest& /*request*/,
                                         TimePoint now) {
  return paths_->take_over(client, now);
}

SessionTable::Outcome SessionTable::step(Client& client, const LeaveRequest& /*request*/,
                                         TimePoint now) {
  return paths_->leave(client, now);
}

void SessionTable::read_mark(Client& client) {
  const auto answer = [&client](const Result<block::WriteMark>& mark) {
    client.lasting_mark.reset();
    client.front_end->on_mark(client.id, mark);
  };
  if (client.state == nullptr) {
    return answer(fail(Errc::kProtocol, "received mark, but expected query"));
  }
  ExportState& state = *client.state;
  if (state.cluster_lock() == nullptr) {
    if (*client.lasting_mark && state.stamp(effects_)) volumes_.changed(state);
    return answer(state.mark());
  }
  // Other targets write to a shared volume too, and keep no record of that.
  if (state.info().shared) return answer(block::WriteMark{});
  if (state.locked && state.sessions.has_writer()) return answer(state.mark());
  if (state.busy) {
    state.mark_waiters.insert(client.id);
    return;
  }
  client.lasting_mark.reset();
  const auto read = [](ExportedVolume& exported) {
    return exported.volume->cluster_lock()->read_claim();
  };
  volumes_.run_job(state, read, [this, &state, id = client.id](const auto& record) {
    const Client* const asker = wake(id);
    if (asker == nullptr) return;
    if (record) return asker->front_end->on_mark(id, mark_in_cluster(state.mark(), *record));
    asker->front_end->on_mark(
        id, fail(Errc::kRefused, "volume {}: {}", state.exported->name, record.error().message));
  });
}

}  // namespace farblock::exports
