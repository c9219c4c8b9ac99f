// The clients and their requests. session_lifecycle.cpp begins and ends their sessions.
#include "export/session_table.h"

#include <algorithm>

#include "export/extent_jobs.h"
#include "export/on_demand/on_demand.h"
#include "export/path_table.h"
#include "export/session_views.h"
#include "os/error.h"
#include "os/text/units.h"

namespace farblock::exports {

SessionTable::SessionTable(Options options, ExportTable& volumes, Effects& effects)
    : options_(std::move(options)),
      volumes_(volumes),
      effects_(effects),
      paths_(std::make_unique<PathTable>(*this)),
      views_(std::make_unique<SessionViews>(*this)),
      extent_jobs_(std::make_unique<ExtentJobs>(*this)) {
  volumes_.boot = options_.boot;
}

SessionTable::~SessionTable() = default;

void SessionTable::set_acl(Acl acl) {
  volumes_.set_acl(std::move(acl));
  for (const auto& [id, client] : clients_) evict_unless_allowed(client);
}

void SessionTable::evict_unless_allowed(const Client& client) {
  const Session* session = client.session;
  const bool writes =
      client.awaits_job ||
      (session != nullptr && (session->writable || session->generation != 0 ||
                              (session->path && session->path->role == Role::kStandby)));
  if (client.state != nullptr &&
      right_of(client, *client.state) < (writes ? Right::kWrite : Right::kRead)) {
    evict(client.id, "its key has lost the right to that");
  }
}

void SessionTable::stop() {
  volumes_.stopping = true;
  for (const auto& [id, client] : clients_) due_.add(id);
}

void SessionTable::connect(ConnectionId id, Peer peer, FrontEnd& front_end) {
  if (Client* client = wake(id)) {
    client->peer = std::move(peer);
    client->front_end = &front_end;
    return;
  }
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
  Client* client = wake(id);
  if (client == nullptr) return;
  client->gone = std::move(why);
  if (client->session != nullptr) client->session->may_return = true;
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

void SessionTable::list(ConnectionId id, const std::string& after, bool whole_pool,
                        const std::function<bool(const ListedVolume&)>& visit) {
  Client& client = *wake(id);
  client.attach_by.reset();  // Listing is a reason to stay without attaching.
  volumes_.list(client.peer, after, whole_pool, visit);
}

void SessionTable::set_busy(ConnectionId id, bool busy) {
  Client* const client = wake(id);
  if (client == nullptr) return;
  client->busy = busy;
  client->attach_by.reset();
}

void SessionTable::submit(ConnectionId id, ControlRequest request) {
  wake(id)->request = std::move(request);
}

void SessionTable::request_mark(ConnectionId id, bool lasting) { wake(id)->lasting_mark = lasting; }

Result<> SessionTable::request_extents(ConnectionId id, ExtentsRequest request) {
  return extent_jobs_->submit(id, std::move(request));
}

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
  if (volumes_.stopping || found == sessions_.end() || !found->second->open ||
      (found->second->reads_snapshot && !found->second->view)) {
    return fail(Errc::kDisconnected, "its session has ended or never began");
  }
  Session& session = *found->second;
  if (session.queues == max_queues) {
    return fail(Errc::kNoResources, "a session has at most {} queues", max_queues);
  }
  ++session.queues;
  return QueueGrant{session_id,
                    session.state->exported.get(),
                    session.writable && (session.attached || !session.path),
                    printable(session.holder),
                    session.path ? session.path->flushes : nullptr,
                    session.view && !session.view->is_live ? session.view->volume.get() : nullptr};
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
  while (true) {
    volumes_.on_demand().advance(now);
    service_clients(now);
    while (ExportState* state = volumes_.take_due(now)) {
      // Clients go first, so that the next save has their changes and does not hold them up.
      service_volume(*state, now);
      volumes_.service(*state, now);
    }
    const TimePoint next = std::min({views_->advance(now), due_.next(), volumes_.next_deadline()});
    if (next > now || next == TimePoint::max()) return next;
  }
}

void SessionTable::service_volume(ExportState& state, TimePoint now) {
  const std::optional<Error> save_error = std::exchange(state.save_error, std::nullopt);
  const std::uint64_t size_bytes = state.exported->size().size_bytes;
  const bool grown = std::exchange(state.announced_size_bytes, size_bytes) != size_bytes;
  // Only these rare events concern all of the volume's clients.
  if (std::exchange(state.rights_changed, false)) {
    for (const ConnectionId id : state.clients) evict_unless_allowed(clients_.at(id));
  }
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
    if (client.session->reads_snapshot) return;
    const bool grown = client.told_size_bytes != client.state->exported->size().size_bytes;
    if (grown && client.session->open) client.front_end->on_grown(client.id, describe(client));
    return;
  }
  if (client.busy) return;
  if (!client.attach_by) client.attach_by = after(now, options_.attach_timeout);
  if (now < *client.attach_by) return due_.add(client.id, *client.attach_by);
  log(options_.log, LogLevel::kWarning, "hung up on {}: it did not attach within {:g} s",
      client.peer.address, in_seconds(options_.attach_timeout));
  evict(client.id, "it did not attach");
}

void SessionTable::complete(Client& client, const Result<ControlReply>& reply) {
  client.request.reset();
  client.demand.reset();
  client.front_end->on_reply(client.id, reply);
}

SessionTable::Outcome SessionTable::wait_for_change(Client& client) {
  client.state->waiters.insert(client.id);
  return std::nullopt;
}

void SessionTable::select(Client& client, ExportState* state) {
  if (client.state != nullptr) {
    client.state->clients.erase(client.id);
    if (client.state->on_demand) volumes_.on_demand().on_changed(*client.state);
  }
  client.state = state;
  if (state == nullptr) return;
  state->clients.insert(client.id);
  if (state->on_demand) volumes_.on_demand().on_changed(*state);
}

Right SessionTable::right_of(const Client& client, const ExportState& state) const {
  return volumes_.right_of(client.peer, state.exported->name);
}

VolumeView SessionTable::describe(Client& client) const {
  const ExportState& state = *client.state;
  client.told_size_bytes = state.exported->size().size_bytes;
  return {state.exported.get(), client.told_size_bytes,
          state.info().read_only || right_of(client, state) != Right::kWrite};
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
