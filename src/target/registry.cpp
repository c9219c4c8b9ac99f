// The registry's events, and the ends of connections and sessions.
#include "target/registry.h"

#include <algorithm>

#include "os/error.h"
#include "protocol/native/io.h"

namespace farblock::target {

using protocol::Control;
using protocol::Step;

namespace {

constexpr std::size_t kMaxRefusalsKept = 1024;
constexpr Duration kRefusalsKeptFor = std::chrono::minutes(1);

bool may_follow(Step step, Step expected) {
  return step == expected || step == Step::kList ||
         (step == Step::kQuery && expected == Step::kAttach) ||
         (step == Step::kResize && expected != Step::kQuery);
}

}  // namespace

void Registry::set_access(AccessConfig access) {
  access_ = std::move(access);
  for (auto& [link, client] : clients_) {
    if (!access_.admits(client.peer.key, client.peer.key_name)) {
      dismiss(link, client, "its key is no longer valid");
    } else if (client.shelf != nullptr) {
      const Session* session = client.session != 0 ? &sessions_.at(client.session) : nullptr;
      const bool writes = client.awaits_job ||
                          (session != nullptr && (session->writable || session->generation != 0));
      if (right_of(client, client.shelf->served->name) < (writes ? Right::kWrite : Right::kRead)) {
        dismiss(link, client, "its key has lost the right to that");
      }
    }
  }
}

void Registry::on_connected(ConnectionId link, Peer peer) {
  Client& client = clients_[link] = {.peer = std::move(peer), .serial = ++connections_};
  // The keys may have changed since its handshake.
  if (!access_.admits(client.peer.key, client.peer.key_name)) {
    dismiss(link, client, "its key is no longer valid");
  }
}

void Registry::on_request(ConnectionId link, const Control& request) {
  const auto found = clients_.find(link);
  if (found == clients_.end()) return;
  Client& client = found->second;
  if (request.step == Step::kMark) {
    if (client.mark_request) {
      return answer(link, client, request, fail(Errc::kProtocol, "a mark is still in progress"));
    }
    client.mark_request = request;
  } else if (client.pending) {
    answer(link, client, request,
           fail(Errc::kProtocol, "received {} while {} is still in progress",
                protocol::name_of(request.step), protocol::name_of(client.pending->step)));
  } else if (!may_follow(request.step, client.expected)) {
    const bool known = request.step >= Step::kQuery && request.step <= Step::kResize;
    answer(link, client, request,
           fail(known ? Errc::kProtocol : Errc::kUnsupported, "received {}, but expected {}",
                protocol::name_of(request.step), protocol::name_of(client.expected)));
  } else {
    client.pending = request;
  }
}

void Registry::report_refusal(const Client& client, const Control& request, const Error& cause) {
  ++refusals_[static_cast<std::size_t>(cause.code) % refusals_.size()];
  // Only the operator is told the difference.
  const bool hidden = request.step == Step::kQuery && cause.code == Errc::kNotFound &&
                      names_.contains(request.text);
  const std::string why =
      hidden ? fmt::format("volume {} does not list that key", request.text) : cause.message;
  if (reported_.size() == kMaxRefusalsKept) reported_.clear();
  // The source of a migration finds out in this way that its guest has left.
  const auto terms = request.appended_to<protocol::Attach, protocol::AttachTerms>();
  const bool has_moved_on = cause.code == Errc::kFenced && terms && terms->note.position != 0;
  // Its destination asks until all rings have started, and tells of a refusal that lasts.
  const bool asks_again = terms && (terms->flags & protocol::AttachTerms::kMigrated) != 0 &&
                          (cause.code == Errc::kBusy || cause.code == Errc::kDataLost);
  const bool is_news =
      !has_moved_on && !asks_again && reported_.insert(client.peer.key_name + '\n' + why).second;
  log(options_.log, is_news ? LogLevel::kWarning : LogLevel::kDebug, "refused the {} of {}: {}",
      protocol::name_of(request.step),
      printable(holder_of(client.peer.key_name, client.peer.address)), why);
}

void Registry::answer(ConnectionId link, const Client& client, const Control& request,
                      Result<Control> outcome) {
  if (!outcome) {
    const Error cause = outcome.error();
    report_refusal(client, request, cause);
    outcome = Control{.status = cause.code, .text = cause.message};
  }
  outcome->step = request.step;
  outcome->sequence = request.sequence;
  effects_.reply(link, std::move(*outcome));
}

void Registry::finish_step(ConnectionId link, Client& client, Result<Control> outcome) {
  const Control request = *std::exchange(client.pending, std::nullopt);
  // These two are reasons to be connected without attaching.
  if (outcome && (request.step == Step::kList || request.step == Step::kResize)) {
    client.attach_by.reset();
  }
  answer(link, client, request, std::move(outcome));
}

Registry::Client* Registry::end_wait_for_job(ConnectionId link) {
  const auto found = clients_.find(link);
  if (found == clients_.end() || found->second.gone) return nullptr;
  found->second.awaits_job = false;
  return &found->second;
}

void Registry::on_disconnected(ConnectionId link, std::string cause) {
  const auto found = clients_.find(link);
  if (found != clients_.end()) found->second.gone = std::move(cause);
}

void Registry::on_queue_request(ConnectionId link, std::uint64_t id,
                                const std::optional<Key>& key) {
  const auto found = sessions_.find(id);
  // Another key is not told that it has guessed right.
  if (stopping_ || found == sessions_.end() || !found->second.open ||
      found->second.peer.key != key) {
    return effects_.admit(link, fail(Errc::kDisconnected, "its session has ended or never began"));
  }
  Session& session = found->second;
  if (session.queues == protocol::kMaxQueues) {
    return effects_.admit(
        link, fail(Errc::kNoResources, "a session has at most {} queues", protocol::kMaxQueues));
  }
  ++session.queues;
  effects_.admit(link, exports::QueueGrant{id, session.shelf->served.get(), session.writable,
                                           printable(session.holder)});
}

void Registry::on_queue_closed(std::uint64_t id) { --sessions_.at(id).queues; }

void Registry::close(Session& session) {
  if (std::exchange(session.open, false) && session.queues != 0) effects_.close_queues(session.id);
}

void Registry::dismiss(ConnectionId link, Client& client, std::string why) {
  if (client.gone) return;
  client.gone = std::move(why);
  effects_.hang_up(link);
}

void Registry::end_session(Client& client, TimePoint now) {
  Session& session = sessions_.at(std::exchange(client.session, 0));
  const bool paused = session.generation != 0 && !session.writable;
  log(options_.log, stopping_ || paused ? LogLevel::kInfo : LogLevel::kWarning,
      "ended the session of {} on volume {}: {}", printable(session.holder),
      session.shelf->served->name, *client.gone);
  session.shelf->claim.lose(session.id, now);
  session.link.reset();
  close(session);
}

void Registry::tend(ConnectionId link, Client& client, TimePoint now) {
  if (stopping_ && (client.session == 0 || sessions_.at(client.session).queues == 0)) {
    dismiss(link, client, "the target is stopping");
  }
  if (client.gone) return;
  tend_mark(link, client);
  if (client.awaits_job) return;
  if (client.pending) {
    Outcome outcome = work_on(link, client, now);
    if (!outcome) return;
    finish_step(link, client, std::move(*outcome));
  }
  if (client.expected == Step::kDrain &&
      client.told_size_bytes != client.shelf->served->size().size_bytes) {
    Control notice = tell_facts(client);
    notice.step = Step::kGrown;
    effects_.reply(link, std::move(notice));
  }
  if (client.session != 0) return;
  if (!client.attach_by) client.attach_by = after(now, options_.control_timeout);
  if (now < *client.attach_by) return wake_by(*client.attach_by);
  log(options_.log, LogLevel::kWarning, "hung up on {}: it did not attach within {:g} s",
      client.peer.address, in_seconds(options_.control_timeout));
  dismiss(link, client, "it did not attach");
}

std::size_t Registry::forget_ended_sessions() {
  return std::erase_if(sessions_, [this](const auto& entry) {
    const Session& session = entry.second;
    if (session.link || session.queues != 0) return false;
    std::erase(session.shelf->sessions, &session);
    effects_.session_over();
    return true;
  });
}

TimePoint Registry::advance(TimePoint now) {
  if (now - reported_since_ >= kRefusalsKeptFor) reported_.clear();
  if (reported_.empty()) reported_since_ = now;
  for (bool changed = true; changed;) {
    wake_at_ = TimePoint::max();
    for (auto& [link, client] : clients_) tend(link, client, now);
    for (auto& [link, client] : clients_) {
      if (client.gone && client.session != 0) end_session(client, now);
    }
    const std::size_t left =
        std::erase_if(clients_, [](const auto& entry) { return entry.second.gone.has_value(); });
    changed = left + forget_ended_sessions() != 0;
  }
  tend_shelves(now);
  return wake_at_;
}

bool Registry::idle() const {
  return sessions_.empty() &&
         std::none_of(shelves_.begin(), shelves_.end(), [](const Shelf& shelf) {
           return shelf.saving || shelf.locked || (shelf.busy && !shelf.lost);
         });
}

}  // namespace farblock::target
