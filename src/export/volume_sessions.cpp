#include "export/volume_sessions.h"

#include <algorithm>

#include "os/error.h"

namespace farblock::exports {

Session& VolumeSessions::add(Session session) {
  std::string holder = session.holder;
  Session& added = by_holder_.emplace(std::move(holder), std::move(session))->second;
  if (added.generation != 0) claimants_.push_back(&added);
  if (added.writable) ++writers_;
  if (added.path && added.path->role == Role::kStandby) standbys_.push_back(&added);
  return added;
}

void VolumeSessions::activate(Session& session, std::uint64_t generation) {
  std::erase(standbys_, &session);
  session.path->role = Role::kActive;
  session.generation = generation;
  session.writable = true;
  if (generation != 0) claimants_.push_back(&session);
  ++writers_;
}

void VolumeSessions::erase(const Session& session) {
  std::erase(claimants_, &session);
  if (session.path) std::erase(standbys_, &session);
  if (session.writable) --writers_;
  auto entry = by_holder_.lower_bound(session.holder);
  while (&entry->second != &session) ++entry;
  by_holder_.erase(entry);
}

bool VolumeSessions::has_connected_claimant() const {
  return std::ranges::any_of(claimants_, [](auto* each) { return each->connection.has_value(); });
}

std::vector<const Session*> VolumeSessions::connected(const std::string& holder) const {
  std::vector<const Session*> found;
  for (auto [entry, end] = by_holder_.equal_range(holder); entry != end; ++entry) {
    if (entry->second.connection) found.push_back(&entry->second);
  }
  return found;
}

std::vector<Session*> VolumeSessions::paths(const std::string& holder) {
  std::vector<Session*> found;
  for (auto [entry, end] = by_holder_.equal_range(holder); entry != end; ++entry) {
    if (entry->second.connection && entry->second.path) found.push_back(&entry->second);
  }
  return found;
}

std::vector<Session*> VolumeSessions::rivals(const Session& session) {
  std::vector<Session*> found;
  for (auto [entry, end] = by_holder_.equal_range(session.holder); entry != end; ++entry) {
    if (&entry->second != &session) found.push_back(&entry->second);
  }
  for (Session* other : claimants_) {
    if (session.generation != 0 && other->holder != session.holder) found.push_back(other);
  }
  return found;
}

bool VolumeSessions::has_fenced_queues(const Session& session) {
  return std::ranges::any_of(rivals(session), [](const Session* rival) {
    return rival->queues != 0 && !(rival->path && rival->open);
  });
}

std::vector<SessionStatus> VolumeSessions::status() const {
  std::map<std::uint64_t, const Session*> by_age;
  for (const auto& [holder, session] : by_holder_) by_age[session.number] = &session;
  std::vector<SessionStatus> all;
  all.reserve(by_age.size());
  for (const auto& [number, session] : by_age) {
    const char* const live = session->attached ? "attached" : "attaching";
    all.push_back({printable(session->peer.address), session->peer.transport,
                   session->peer.key_name, printable(session->initiator), session->writable,
                   session->generation, session->queues,
                   session->connection && session->open ? live : "ending"});
    all.back().reads_snapshot = session->reads_snapshot;
    all.back().connection = session->connection;
  }
  return all;
}

}  // namespace farblock::exports
