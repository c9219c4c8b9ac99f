// The control steps but the attach: query, list, resize, drain and detach.
#include <algorithm>

#include "os/error.h"
#include "os/text/lists.h"
#include "os/text/units.h"
#include "protocol/native/io.h"
#include "protocol/native/listing.h"
#include "target/registry.h"

namespace farblock::target {

using protocol::Control;
using protocol::Step;

namespace {

constexpr std::size_t kMaxNamesInAnError = 8;

}  // namespace

Registry::Outcome Registry::work_on(ConnectionId link, Client& client, TimePoint now) {
  switch (client.pending->step) {
    case Step::kQuery: return query(client);
    case Step::kAttach: return attach(link, client, now);
    case Step::kDrain: return drain(client);
    case Step::kList: return list(client);
    case Step::kResize: return resize(link, client);
    default: return detach(client, now);
  }
}

Right Registry::right_of(const Client& client, const std::string& volume) const {
  return access_.right_of(client.peer.key_name, volume);
}

protocol::VolumeDescriptor Registry::facts_for(const Client& client, const Shelf& shelf) const {
  using protocol::VolumeDescriptor;
  const volume::Info& info = shelf.served->volume->info();
  const bool read_only = info.read_only || right_of(client, shelf.served->name) != Right::kWrite;
  const std::uint32_t flags = (read_only ? VolumeDescriptor::kReadOnly : 0) |
                              (info.shared ? VolumeDescriptor::kShared : 0) |
                              (info.is_ram ? VolumeDescriptor::kInRam : 0);
  return {.size_bytes = shelf.served->size().size_bytes,
          .identity = info.identity,
          .block_size_bytes = info.block_size_bytes,
          .flags = flags,
          .max_request_bytes = protocol::kMaxRequestBytes,
          .max_segments = protocol::kMaxSegments,
          .max_queues = protocol::kMaxQueues,
          .max_depth = protocol::kMaxDepth,
          .max_regions = protocol::kMaxRegions,
          .reserved = 0};
}

Control Registry::tell_facts(Client& client) const {
  const protocol::VolumeDescriptor facts = facts_for(client, *client.shelf);
  client.told_size_bytes = facts.size_bytes;
  Control message{.text = client.shelf->served->name};
  message.set_body(facts);
  return message;
}

// Every answer is the one that a target with only this key's volumes would give.
Result<std::string> Registry::find_name(const Client& client, const std::string& asked) const {
  if (asked.size() > protocol::kMaxNameBytes) {
    return fail(Errc::kInvalidArgument, "a volume's name has at most {} bytes, not {}",
                protocol::kMaxNameBytes, asked.size());
  }
  if (right_of(client, asked) != Right::kNone && names_.contains(asked)) return asked;
  std::vector<std::string> usable;
  for (const auto& [name, entry] : names_) {
    if (right_of(client, name) == Right::kNone) continue;
    usable.push_back(usable.size() < kMaxNamesInAnError ? name : "more (see `farblock list`)");
    if (usable.size() > kMaxNamesInAnError) break;
  }
  if (usable.empty()) {
    return fail(Errc::kNotFound, "the target has no volume{}",
                client.peer.key ? " for this key; add the key to one's readers or writers" : "");
  }
  if (!asked.empty()) {
    return fail(Errc::kNotFound, "there is no volume '{}'; the target has: {}", printable(asked),
                join(usable, ", "));
  }
  if (usable.size() == 1) return usable.front();
  return fail(Errc::kInvalidArgument, "the address must end in /VOLUME, which is one of: {}",
              join(usable, ", "));
}

Registry::Outcome Registry::query(Client& client) {
  const auto name = find_name(client, client.pending->text);
  FARBLOCK_TRY(name);
  const auto& [shelf, why_not_open] = names_.at(*name);
  if (shelf == nullptr) {
    return fail(Errc::kRefused, "volume {} is not open yet{}{}", *name,
                why_not_open.empty() ? "" : ": ", why_not_open);
  }
  if (shelf->lost)
    return fail(Errc::kRefused, "volume {} is being reopened: {}", *name, *shelf->lost);
  client.shelf = shelf;
  client.expected = Step::kAttach;
  return tell_facts(client);
}

Registry::Outcome Registry::list(const Client& client) {
  protocol::Listing page;
  for (auto next = names_.upper_bound(client.pending->text); next != names_.end(); ++next) {
    const auto& [name, entry] = *next;
    if (entry.shelf == nullptr || right_of(client, name) == Right::kNone) continue;
    if (!page.add({name, facts_for(client, *entry.shelf)})) break;
  }
  return page.reply();
}

Registry::Outcome Registry::resize(ConnectionId link, Client& client) {
  const auto asked = client.pending->body_as<protocol::Resize>();
  if (!asked) return fail(Errc::kProtocol, "the resize is malformed");
  Shelf& shelf = *client.shelf;
  if (right_of(client, shelf.served->name) != Right::kWrite) {
    return fail(Errc::kAccessDenied, "this key may only read volume {}; resize it with a writer's",
                shelf.served->name);
  }
  if (shelf.busy) return std::nullopt;
  shelf.busy = client.awaits_job = true;
  effects_.run([&shelf, link, served = shelf.served, size_bytes = asked->size_bytes]() -> Event {
    Result<> outcome = served->volume->grow(size_bytes);
    if (outcome) outcome = served->update_size();
    return [&shelf, link, outcome](Registry& self) { self.on_resized(shelf, link, outcome); };
  });
  return std::nullopt;
}

void Registry::on_resized(Shelf& shelf, ConnectionId link, const Result<>& outcome) {
  shelf.busy = false;
  const ExportedVolume& served = *shelf.served;
  Client* const client = end_wait_for_job(link);
  if (outcome) {
    log(options_.log, LogLevel::kInfo, "{} resized volume {} to {}",
        client == nullptr ? "a client that has left"
                          : printable(holder_of(client->peer.key_name, client->peer.address)),
        served.name, format_size(served.size().size_bytes));
  }
  if (client == nullptr) return;
  if (outcome) return finish_step(link, *client, tell_facts(*client));
  finish_step(link, *client, fail(outcome.error(), "volume {}", served.name));
}

Registry::Outcome Registry::drain(Client& client) {
  Session& session = sessions_.at(client.session);
  close(session);
  if (session.queues != 0) return std::nullopt;
  client.expected = Step::kDetach;
  return Control{};
}

void Registry::let_go_of_claim(Shelf& shelf, const Session& session, const Control& request,
                               TimePoint now) {
  const auto detach = request.body_as<protocol::Detach>();
  if (detach && session.writable && shelf.served->volume->info().shared) {
    shelf.shared_notes.on_detach(session.holder, detach->note, epoch_of(shelf));
  }
  if (shelf.claim.session() != session.id) return;
  const bool keeps = detach && (detach->flags & protocol::Detach::kKeepClaim) != 0;
  if (keeps) {
    shelf.claim.lose(session.id, now);
  } else {
    shelf.claim.release(session.id);
  }
  if (detach) shelf.history.set_writer(in_epoch(detach->note, epoch_of(shelf)), session.instance);
  // A cluster's record can be stamped only under the lock, and not when a reader asks.
  if (!keeps && shelf.served->volume->cluster() != nullptr) {
    shelf.history.stamp = effects_.new_session_id();
  }
  shelf.save_wanted = true;
}

Registry::Outcome Registry::detach(Client& client, TimePoint now) {
  Shelf& shelf = *client.shelf;
  if (client.session != 0) {
    Session& session = sessions_.at(std::exchange(client.session, 0));
    log(options_.log, LogLevel::kInfo, "detached {} from volume {}", printable(session.holder),
        shelf.served->name);
    let_go_of_claim(shelf, session, *client.pending, now);
    session.link.reset();
  }
  // The next writer may come through another target, as soon as this one has its answer.
  if (shelf.claimed_on == client.serial && owes_drop(shelf)) return std::nullopt;
  client.shelf = nullptr;
  client.expected = Step::kQuery;
  return Control{};
}

}  // namespace farblock::target
