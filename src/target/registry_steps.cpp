// The control steps: query, attach, drain and detach.
#include <algorithm>

#include "os/error.h"
#include "protocol/io.h"
#include "target/registry.h"

namespace farblock::target {

using protocol::Attach;
using protocol::Control;
using protocol::Step;

namespace {

// More than any volume's life holds, and far from overflowing.
constexpr std::uint64_t kMaxGeneration = std::uint64_t{1} << 62;

protocol::VolumeFacts facts_of(const volume::Info& info) {
  using protocol::VolumeFacts;
  const std::uint32_t flags = (info.read_only ? VolumeFacts::kReadOnly : 0) |
                              (info.shared ? VolumeFacts::kShared : 0) |
                              (info.is_ram ? VolumeFacts::kInRam : 0);
  return {.size_bytes = info.size_bytes,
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

bool needs_claim(const Attach& attach, const ServedVolume& served) {
  return (attach.flags & Attach::kWrite) != 0 && !served.volume->info().shared;
}

Claim::Ask ask_of(const std::string& name, const Attach& attach) {
  return {name, attach.generation, (attach.flags & Attach::kForce) != 0};
}

}  // namespace

Registry::Outcome Registry::work_on(LinkId link, Client& client, TimePoint now) {
  switch (client.pending->step) {
    case Step::kQuery: return query(client);
    case Step::kAttach: return attach(link, client, now);
    case Step::kDrain: return drain(client);
    default: break;
  }
  return detach(client);
}

std::string Registry::volume_names() const {
  std::string names;
  for (const Shelf& shelf : shelves_) names += (names.empty() ? "" : ", ") + shelf.served->name;
  return names;
}

Registry::Outcome Registry::query(Client& client) {
  const std::string& name = client.pending->text;
  if (name.empty() && shelves_.size() != 1) {
    return fail(Errc::kInvalidArgument, "the address must end in /VOLUME, which is one of: {}",
                volume_names());
  }
  const auto shelf = std::find_if(shelves_.begin(), shelves_.end(), [&](const Shelf& candidate) {
    return name.empty() || candidate.served->name == name;
  });
  if (shelf == shelves_.end()) {
    return fail(Errc::kNotFound, "there is no volume '{}'; the target has: {}", printable(name),
                volume_names());
  }
  client.shelf = &*shelf;
  client.expected = Step::kAttach;
  Control reply{.text = shelf->served->name};
  reply.set_body(facts_of(shelf->served->volume->info()));
  return reply;
}

Result<bool> Registry::judge(const Shelf& shelf, const std::string& name, const Attach& attach,
                             TimePoint now) {
  const std::string& volume = shelf.served->name;
  if ((attach.flags & Attach::kWrite) != 0 && shelf.served->volume->info().read_only) {
    return fail(Errc::kReadOnly, "volume {} is read-only; open it for reading only", volume);
  }
  const bool claims = needs_claim(attach, *shelf.served);
  // Two live initiators of one name must not fence each other in turn. A generation settles that.
  const auto is_namesake = [&](const auto& entry) {
    const Session& other = entry.second;
    return other.link && other.shelf == &shelf && other.name == name &&
           other.instance != attach.instance;
  };
  if ((attach.flags & Attach::kAgain) != 0 && !(claims && attach.generation != 0) &&
      std::any_of(sessions_.begin(), sessions_.end(), is_namesake)) {
    return fail(Errc::kBusy, "another client named {} has attached; give each its own name",
                printable(name));
  }
  if (!claims) return true;

  const std::string holder = printable(shelf.claim.holder());
  switch (shelf.claim.judge(ask_of(name, attach), now)) {
    case Claim::Verdict::kGranted: return true;
    case Claim::Verdict::kWait:
      wake_at_ = std::min(wake_at_, shelf.claim.kept_until());
      return false;
    case Claim::Verdict::kHeld:
      return fail(Errc::kBusy,
                  "volume {} is being written by {}; stop that writer, or take over with --force",
                  volume, holder);
    case Claim::Verdict::kSuperseded: break;
  }
  return fail(Errc::kFenced, "{} has taken volume {} over",
              holder.empty() ? "another writer" : holder, volume);
}

// An attach can arrive after its initiator has given its connection up and attached on another.
bool Registry::is_overtaken(const Client& client, const std::string& name) const {
  const Shelf& shelf = *client.shelf;
  if (shelf.claim.holder() == name && shelf.claimed_on > client.serial) return true;
  return std::any_of(sessions_.begin(), sessions_.end(), [&](const auto& entry) {
    const Session& other = entry.second;
    return other.link && other.shelf == &shelf && other.name == name &&
           clients_.at(*other.link).serial > client.serial;
  });
}

bool Registry::excludes(const Session& newer, const Session& older) {
  return &newer != &older && newer.shelf == older.shelf &&
         (newer.name == older.name || (newer.generation != 0 && older.generation != 0));
}

Result<bool> Registry::open_session(LinkId link, Client& client, TimePoint now) {
  const auto attach = client.pending->body_as<Attach>();
  const std::string& name = client.pending->text;
  if (!attach || !protocol::is_initiator_name(name) || attach->generation > kMaxGeneration) {
    return fail(Errc::kProtocol, "the attach is malformed");
  }
  if ((attach->flags & ~(Attach::kWrite | Attach::kForce | Attach::kAgain)) != 0) {
    return fail(Errc::kUnsupported, "the attach has flags that this target does not know");
  }
  if (is_overtaken(client, name)) {
    return fail(Errc::kBusy, "{} has attached on a later connection", printable(name));
  }
  Shelf& shelf = *client.shelf;
  if (auto may = judge(shelf, name, *attach, now); !may || !*may) return may;

  client.session = effects_.new_session_id();
  client.attach_by.reset();
  Session& session = sessions_[client.session] = {
      &shelf, name, attach->instance, (attach->flags & Attach::kWrite) != 0, 0, link};
  if (needs_claim(*attach, *shelf.served)) {
    shelf.claim.grant(ask_of(name, *attach), client.session);
    shelf.claimed_on = client.serial;
    shelf.save_wanted = true;
    session.generation = shelf.claim.generation();
  }
  for (auto& [id, older] : sessions_) {
    if (!excludes(session, older)) continue;
    close(id, older);
    if (!older.link) continue;
    dismiss(*older.link, clients_.at(*older.link),
            fmt::format("fenced by a new session of {}", printable(name)));
  }
  return true;
}

Registry::Outcome Registry::attach(LinkId link, Client& client, TimePoint now) {
  if (client.session == 0) {
    const Result<bool> opened = open_session(link, client, now);
    if (!opened) return fail(opened.error());
    if (!*opened) return std::nullopt;
  }
  const Session& session = sessions_.at(client.session);
  const ServedVolume& served = *session.shelf->served;
  const bool fenced = std::none_of(sessions_.begin(), sessions_.end(), [&](const auto& entry) {
    return excludes(session, entry.second) && entry.second.queues != 0;
  });
  if (!fenced || session.generation > session.shelf->durable.generation) return std::nullopt;

  log(options_.log, LogLevel::kInfo, "attached {} ({}) to volume {} for {}",
      printable(session.name), client.peer, served.name,
      session.generation != 0 ? fmt::format("writing, generation {}", session.generation)
      : session.writable      ? "writing, shared"
                              : "reading");
  client.expected = Step::kDrain;
  Control reply;
  reply.set_body(
      protocol::Attached{client.session, session.generation, options_.boot, served.failed_syncs()});
  return reply;
}

Registry::Outcome Registry::drain(Client& client) {
  Session& session = sessions_.at(client.session);
  close(client.session, session);
  if (session.queues != 0) return std::nullopt;
  client.expected = Step::kDetach;
  return Control{};
}

Registry::Outcome Registry::detach(Client& client) {
  const std::uint64_t id = std::exchange(client.session, 0);
  Session& session = sessions_.at(id);
  log(options_.log, LogLevel::kInfo, "detached {} from volume {}", printable(session.name),
      session.shelf->served->name);
  session.shelf->claim.release(id);
  if (session.generation != 0) session.shelf->save_wanted = true;
  session.link.reset();
  client.expected = Step::kQuery;
  return Control{};
}

}  // namespace farblock::target
