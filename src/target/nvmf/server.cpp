#include "target/nvmf/server.h"

#include "os/error.h"
#include "target/nvmf/auth/chap_exchange.h"

namespace farblock::target::nvmf {

Result<> Server::start(const Transports& transports) {
  for (std::size_t i = 0; i < transports.size(); ++i) {
    if (transports[i])
      FARBLOCK_TRY(assign(poll_groups_[i], transports[i]->create_poll_group(*this)));
  }
  return {};
}

bool Server::try_to_stop() {
  close_all();
  if (!connections_.empty()) return false;
  poll_groups_ = {};
  return true;
}

bool Server::advance() {
  if (active_.empty() && !context.needs_submit) return false;
  const bool worked = exports::advance_all(active_);
  context.submit_to_volumes();
  return worked;
}

Connection* Server::find_open(ConnectionId id) {
  const auto found = connections_.find(id);
  return found == connections_.end() || found->second->closing_ ? nullptr : found->second.get();
}

bool Server::take_slot(Connection& connection, const std::string& key_name) {
  connection.slot_.reset();
  const Result<> taken = assign(connection.slot_, limiter_.acquire(key_name));
  if (taken) return true;
  limiter_.count_refusal(taken.error().code);
  log(context.log, LogLevel::kWarning, "refused {}: {}", connection.info().peer.to_string(),
      taken.error().message);
  connection.close(taken.error().message);
  return false;
}

void Server::add(std::unique_ptr<Connection> added) {
  Connection& connection = *added;
  connections_.emplace(connection.id(), std::move(added));
  tell_control([id = connection.id(), info = connection.info()](Control& control) {
    control.on_connected(id, info);
  });
  if (!take_slot(connection, "")) return;
  const Result<> started = connection.start();
  if (!started) connection.close_for_violation(started.error().message);
}

void Server::complete(ConnectionId id, const nvme::Command& command, nvme::Reply reply) {
  if (Connection* connection = find_open(id)) connection->complete(command, std::move(reply));
}

void Server::count_under_key(ConnectionId id, const std::string& key_name) {
  if (Connection* connection = find_open(id)) take_slot(*connection, key_name);
}

void Server::start_io(ConnectionId id, const IoGrant& grant) {
  Connection* const connection = find_open(id);
  if (connection == nullptr) return;
  Session& session = sessions_[grant.queue.session];
  if (!session.staging) session.staging = std::make_shared<exports::StagingQuota>(context.staging);
  session.queues.insert(id);
  ++queue_count_;
  connection->session_ = grant.queue.session;
  connection->io_ = connection->create_io(grant, session.staging);
  if (draining_) connection->io_->drain();
}

void Server::set_write_access(ConnectionId id, WriteAccess access) {
  Connection* const connection = find_open(id);
  if (connection != nullptr && connection->io_) connection->io_->set_write_access(access);
}

void Server::close(ConnectionId id) {
  if (Connection* connection = find_open(id)) connection->close("the target has closed it");
}

void Server::close_queues(std::uint64_t session) {
  const auto found = sessions_.find(session);
  if (found == sessions_.end()) return;
  for (const ConnectionId id : found->second.queues) close(id);
}

void Server::close_all() {
  for (const auto& [id, connection] : connections_) connection->close("the target is stopping");
}

void Server::drain() {
  draining_ = true;
  for (const auto& [id, connection] : connections_) {
    if (connection->io_) connection->io_->drain();
  }
}

void Server::pass_on(ConnectionId id, const nvme::Command& command, std::vector<std::byte> data) {
  if (ChapExchange::handles(command)) {
    proofs_.add({id, command, std::move(data)});
    return pass_on_next_proof();
  }
  tell_control([id, command, kept = std::move(data)](Control& control) {
    control.on_command(id, command, kept);
  });
}

void Server::pass_on_next_proof() {
  std::optional<ProofLine::Item> next = proofs_.begin_next();
  if (!next) return;
  tell_control([this, item = std::move(*next)](Control& control) {
    control.on_command(item.id, item.command, item.data);
    context.loop.post([this] {
      proofs_.finish();
      pass_on_next_proof();
    });
  });
}

void Server::retire(ConnectionId id) {
  proofs_.remove(id);
  context.loop.post([this, id] {
    std::unique_ptr<Connection> connection = std::move(connections_.extract(id).mapped());
    if (connection->io_) {
      std::erase(active_, connection->io_.get());
      auto& queues = sessions_.at(connection->session_).queues;
      queues.erase(id);
      if (queues.empty()) sessions_.erase(connection->session_);
      --queue_count_;
    }
    std::string cause = std::move(connection->cause_);
    if (cause.empty()) cause = "the target has closed it";
    connection.reset();  // It refers to the volume, which the event may release.
    tell_control([id, cause](Control& control) { control.on_closed(id, cause); });
  });
}

}  // namespace farblock::target::nvmf
