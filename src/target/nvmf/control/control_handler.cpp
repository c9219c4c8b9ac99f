#include "target/nvmf/control/control_handler.h"

#include "os/error.h"

namespace farblock::target::nvmf {

void ControlHandler::set_access(const AccessConfig& access) {
  context_.admission.set_access(access);
  revision_.reset();
}

TimePoint ControlHandler::advance(TimePoint now) {
  // A starting target adds its volumes one by one, and only then listens.
  if (ports().empty()) return TimePoint::max();
  if (const std::uint64_t revision = context_.volumes.revision(); revision_ != revision) {
    revision_ = revision;
    context_.subsystems.update();
    for (const auto& [id, entry] : entries_) {
      if (entry.association) entry.association->recheck();
    }
  } else if (!context_.volumes.offers().changes().empty()) {
    for (const auto& [id, entry] : entries_) {
      if (entry.association) entry.association->recheck_pool();
    }
  }
  bool has_worked = false;
  while (const auto id = context_.due.take(now)) {
    if (const auto found = entries_.find(*id); found != entries_.end() && found->second.finder) {
      has_worked = true;
      find_volume(found->second);
      // Its key may have been withdrawn while it waited.
      if (found->second.association) found->second.association->recheck();
    }
    Association* const association = association_at(id);
    if (association == nullptr) continue;
    has_worked = true;
    association->advance(now);
    if (entries_.at(*id).closed && association->is_over()) erase(*id);
  }
  while (const auto overdue = context_.pending.take_overdue(now)) {
    entries_.at(overdue->id).queue.drop(overdue->why);
  }
  return has_worked ? now : std::min(context_.due.next(), context_.pending.next_deadline());
}

Association* ControlHandler::association_at(std::optional<ConnectionId> admin_queue) {
  const auto found = admin_queue ? entries_.find(*admin_queue) : entries_.end();
  return found == entries_.end() ? nullptr : found->second.association.get();
}

bool ControlHandler::expects_connection(const std::string& path) const {
  const std::size_t arrived = context_.pending.expected_on(path);
  std::size_t missing = 0;
  for (auto [at, end] = by_path_.equal_range(path); at != end && missing <= arrived; ++at) {
    missing += at->second->missing_queues();
  }
  return missing > arrived;
}

std::set<ConnectionId> ControlHandler::users_of(const Key& key) const {
  std::set<ConnectionId> users;
  for (const auto& [id, entry] : entries_) {
    const std::optional<NamedKey>& proved = entry.queue.host().key;
    if (proved && proved->key == key) users.insert(entry.admin_queue.value_or(id));
  }
  return users;
}

void ControlHandler::on_connected(ConnectionId id, const ConnectionInfo& info) {
  entries_.emplace(id, Entry{HostQueue(context_, id, info)});
  const std::string path = path_of(info);
  context_.pending.add(id, info.port_id, expects_connection(path) ? path : "");
}

void ControlHandler::on_secured(ConnectionId id, const TlsPeer& peer) {
  entries_.at(id).queue.on_secured(peer);
}

void ControlHandler::on_command(ConnectionId id, const nvme::Command& command, Bytes data) {
  Entry& entry = entries_.at(id);
  switch (entry.queue.on_command(command, data)) {
    case HostQueue::Next::kNothing: return;
    case HostQueue::Next::kExecute: return entry.association->on_command(command);
    case HostQueue::Next::kDecide:
      return entry.queue.is_admin() ? find_volume(entry) : join_controller(entry);
  }
}

void ControlHandler::find_volume(Entry& entry) {
  if (!entry.finder) entry.finder = std::make_unique<VolumeFinder>(context_, entry.queue.id());
  const VolumeFinder::Outcome volume = entry.finder->advance(entry.queue.host());
  if (!volume) return entry.queue.wait();
  if (!*volume || **volume == nullptr) entry.finder->end();
  create_controller(entry, *volume);
  entry.finder.reset();
}

void ControlHandler::create_controller(Entry& entry,
                                       const Result<const exports::ExportedVolume*>& volume) {
  HostQueue& queue = entry.queue;
  if (!volume) {
    return queue.refuse(volume.error().code == Errc::kRefused
                            ? busy_reply()
                            : nvme::invalid_parameter(nvme::ConnectField::kSubsystemNqn),
                        volume.error());
  }
  if (*volume == nullptr) {
    if (discovery_controllers_ == context_.max_discovery_controllers) {
      return queue.refuse(
          busy_reply(), make_error(Errc::kNoResources,
                                   "a target has at most {} discovery controllers; disconnect some",
                                   context_.max_discovery_controllers));
    }
    ++discovery_controllers_;
  }
  entry.association = std::make_unique<Association>(context_, queue, *volume);
  entry.by_path = by_path_.emplace(path_of(queue.host().link), entry.association.get());
}

void ControlHandler::join_controller(Entry& entry) {
  HostQueue& queue = entry.queue;
  const auto admin_queue = context_.controller_ids.admin_queue_of(queue.controller_id());
  Association* const association = association_at(admin_queue);
  if (association != nullptr && association->belongs_to(queue.host())) {
    entry.admin_queue = admin_queue;
    return association->add_queue(queue);
  }
  // The controller may have ended while the host was connecting, so it should start again. Another
  // host is not told that it has guessed an id.
  nvme::Reply reply = nvme::invalid_parameter(nvme::ConnectField::kControllerId);
  reply.status = nvme::transient_error(NVME_SC_CONNECT_INVALID_PARAM, NVME_SCT_CMD_SPECIFIC);
  queue.refuse(reply, {Errc::kDisconnected,
                       "it asks for an I/O queue of a controller that has ended, or that has "
                       "another subsystem, host NQN, host id or key"});
}

void ControlHandler::on_write_wanted(ConnectionId id) {
  if (Association* association = association_at(entries_.at(id).admin_queue)) {
    association->on_write_wanted();
  }
}

void ControlHandler::on_closed(ConnectionId id, const std::string& cause) {
  Entry& entry = entries_.at(id);
  entry.queue.on_closed();
  if (entry.finder) entry.finder->end();
  if (entry.association) {
    entry.closed = true;
    return entry.association->end(cause);
  }
  if (Association* association = association_at(entry.admin_queue)) {
    association->on_queue_closed(entry.queue);
  }
  entries_.erase(id);
}

void ControlHandler::erase(ConnectionId id) {
  const auto erased = entries_.extract(id);
  by_path_.erase(erased.mapped().by_path);
  if (erased.mapped().association->is_discovery()) --discovery_controllers_;
  context_.due.add(id);  // Takes a distant deadline off the list.
}

}  // namespace farblock::target::nvmf
