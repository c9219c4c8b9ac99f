// The registry's events, and the ends of connections and sessions.
#include "target/registry.h"

#include <algorithm>

#include "os/error.h"
#include "protocol/io.h"

namespace farblock::target {

using protocol::Control;
using protocol::Step;

constexpr Duration kSaveAgainAfter = std::chrono::seconds(1);

Registry::Registry(std::span<const ServedVolume> volumes, Options options, Effects& effects,
                   TimePoint now)
    : options_(std::move(options)), effects_(effects) {
  for (const ServedVolume& volume : volumes) {
    const VolumeState& state = volume.first_state;
    shelves_.push_back({&volume, Claim(state.generation, state.claimed, now), state});
  }
}

void Registry::on_connected(LinkId link, std::string peer) {
  clients_[link] = {.peer = std::move(peer), .serial = ++connections_};
}

void Registry::on_request(LinkId link, const Control& request) {
  const auto found = clients_.find(link);
  if (found == clients_.end()) return;
  Client& client = found->second;
  const bool asks_again = request.step == Step::kQuery && client.expected == Step::kAttach;
  if (client.pending) {
    answer(link, client, request,
           fail(Errc::kProtocol, "received {} while {} is still in progress",
                protocol::name_of(request.step), protocol::name_of(client.pending->step)));
  } else if (request.step != client.expected && !asks_again) {
    const bool known = request.step >= Step::kQuery && request.step <= Step::kDetach;
    answer(link, client, request,
           fail(known ? Errc::kProtocol : Errc::kUnsupported, "received {}, but expected {}",
                protocol::name_of(request.step), protocol::name_of(client.expected)));
  } else {
    client.pending = request;
  }
}

void Registry::answer(LinkId link, Client& client, const Control& request,
                      Result<Control> outcome) {
  if (!outcome) {
    log(options_.log, LogLevel::kWarning, "refused the {} of {}: {}",
        protocol::name_of(request.step), client.peer, outcome.error().message);
    outcome = Control{.status = outcome.error().code, .text = outcome.error().message};
  }
  outcome->step = request.step;
  outcome->sequence = request.sequence;
  effects_.reply(link, std::move(*outcome));
}

void Registry::on_disconnected(LinkId link, std::string cause) {
  const auto found = clients_.find(link);
  if (found != clients_.end()) found->second.gone = std::move(cause);
}

void Registry::on_queue_request(LinkId link, std::uint64_t id) {
  const auto found = sessions_.find(id);
  if (stopping_ || found == sessions_.end() || !found->second.open) {
    return effects_.admit(link, fail(Errc::kDisconnected, "its session has ended or never began"));
  }
  Session& session = found->second;
  if (session.queues == protocol::kMaxQueues) {
    return effects_.admit(
        link, fail(Errc::kNoResources, "a session has at most {} queues", protocol::kMaxQueues));
  }
  ++session.queues;
  effects_.admit(link,
                 Admission{id, session.shelf->served, session.writable, printable(session.name)});
}

void Registry::on_queue_closed(std::uint64_t id) { --sessions_.at(id).queues; }

void Registry::on_sync_failed(const ServedVolume& volume) { shelf_of(volume).save_wanted = true; }

void Registry::save(Shelf& shelf, TimePoint now) {
  if (shelf.saving) return;
  // Linux will not report that failure again, so a restart must not forget it.
  const bool owed = shelf.served->failed_syncs() != shelf.durable.failed_syncs;
  if (!std::exchange(shelf.save_wanted, false) && !(owed && now >= shelf.save_again_at)) {
    if (owed) wake_at_ = std::min(wake_at_, shelf.save_again_at);
    return;
  }
  const VolumeState state{shelf.claim.generation(), shelf.served->failed_syncs(),
                          shelf.claim.claimed()};
  if (state == shelf.durable) return;
  shelf.saving = state;
  shelf.save_again_at = now + kSaveAgainAfter;
  effects_.save(*shelf.served, state);
}

void Registry::on_saved(const ServedVolume& volume, const Result<>& outcome) {
  Shelf& shelf = shelf_of(volume);
  const VolumeState state = *std::exchange(shelf.saving, std::nullopt);
  if (outcome) {
    shelf.durable = state;
    return;
  }
  log(options_.log, LogLevel::kError, "volume {}: {}", volume.name, outcome.error().message);
  // A generation that a restart would forget could let a superseded writer back in.
  for (auto& [link, client] : clients_) {
    if (client.session == 0 || client.shelf != &shelf || client.expected != Step::kAttach) continue;
    if (sessions_.at(client.session).generation <= shelf.durable.generation) continue;
    answer(link, client, *std::exchange(client.pending, std::nullopt),
           fail(outcome.error(), "cannot record the claim"));
    shelf.claim.release(client.session);
    sessions_.erase(std::exchange(client.session, 0));
  }
}

void Registry::close(std::uint64_t id, Session& session) {
  if (std::exchange(session.open, false) && session.queues != 0) effects_.close_queues(id);
}

void Registry::dismiss(LinkId link, Client& client, std::string why) {
  if (client.gone) return;
  client.gone = std::move(why);
  effects_.hang_up(link);
}

void Registry::end_session(Client& client, TimePoint now) {
  const std::uint64_t id = std::exchange(client.session, 0);
  Session& session = sessions_.at(id);
  log(options_.log, stopping_ ? LogLevel::kInfo : LogLevel::kWarning,
      "ended the session of {} on volume {}: {}", printable(session.name),
      session.shelf->served->name, *client.gone);
  session.shelf->claim.lose(id, now);
  session.link.reset();
  close(id, session);
}

void Registry::tend(LinkId link, Client& client, TimePoint now) {
  if (stopping_ && (client.session == 0 || sessions_.at(client.session).queues == 0)) {
    dismiss(link, client, "the target is stopping");
  }
  if (client.gone) return;
  if (client.pending) {
    Outcome outcome = work_on(link, client, now);
    if (!outcome) return;
    answer(link, client, *std::exchange(client.pending, std::nullopt), std::move(*outcome));
  }
  if (client.session != 0) return;
  if (!client.attach_by) client.attach_by = after(now, options_.control_timeout);
  if (now < *client.attach_by) {
    wake_at_ = std::min(wake_at_, *client.attach_by);
    return;
  }
  log(options_.log, LogLevel::kWarning, "hung up on {}: it did not attach within {:g} s",
      client.peer, in_seconds(options_.control_timeout));
  dismiss(link, client, "it did not attach");
}

TimePoint Registry::advance(TimePoint now) {
  for (bool changed = true; changed;) {
    wake_at_ = TimePoint::max();
    for (auto& [link, client] : clients_) tend(link, client, now);
    for (auto& [link, client] : clients_) {
      if (client.gone && client.session != 0) end_session(client, now);
    }
    const std::size_t left =
        std::erase_if(clients_, [](const auto& entry) { return entry.second.gone.has_value(); });
    const std::size_t over = std::erase_if(sessions_, [](const auto& entry) {
      return !entry.second.link && entry.second.queues == 0;
    });
    for (std::size_t i = 0; i < over; ++i) effects_.session_over();
    changed = left + over != 0;
  }
  for (Shelf& shelf : shelves_) save(shelf, now);
  return wake_at_;
}

bool Registry::idle() const {
  return sessions_.empty() &&
         std::none_of(shelves_.begin(), shelves_.end(),
                      [](const Shelf& shelf) { return shelf.saving.has_value(); });
}

}  // namespace farblock::target
