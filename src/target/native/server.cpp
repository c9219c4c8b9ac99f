#include "target/native/server.h"

#include <algorithm>

#include "os/error.h"
#include "target/control_plane.h"
#include "target/local_users.h"
#include "target/native/control_connection.h"
#include "target/native/io_queue.h"

namespace farblock::target::native {

bool PollGroup::poll() {
  const bool worked = fabric->poll();
  return server.advance() || worked;
}

Server::Server(exports::IoContext& io_context, const Settings& target_settings,
               ConnectionLimiter& limiter, PostEvent post)
    : context(io_context),
      settings(target_settings),
      post_event(std::move(post)),
      limiter_(limiter) {}

Server::~Server() = default;

Result<> Server::add(const fabric::Domain& domain) {
  auto worker = fabric::Worker::create(domain);
  FARBLOCK_TRY(worker);
  poll_groups_.emplace_back(*this, context.loop, poll_groups_.size(), std::move(*worker));
  return {};
}

bool Server::advance() {
  if (active_.empty() && !context.needs_submit) return false;
  const bool worked = exports::advance_all(active_);
  context.submit_to_volumes();
  return worked;
}

PollGroup& Server::poll_group_of(const fabric::Request& request) {
  return *std::ranges::find_if(
      poll_groups_, [&](const PollGroup& each) { return each.fabric.get() == &request.worker(); });
}

void Server::admit_other_users(bool admitted) {
  admits_other_users_ = admitted;
  if (admitted) return;
  for (const ConnectionId id : std::exchange(other_users_, {})) hang_up(id);
}

void Server::on_request(fabric::Request request,
                        const std::optional<os::IpAddress>& loopback_port) {
  Result<> own_user;
  if (loopback_port && !request.key()) {
    own_user = check_local_user(*loopback_port, request.peer_address());
  }
  const Result<> taken = own_user || admits_other_users_ ? accept(request, !own_user) : own_user;
  if (taken) return;
  log(settings.log, LogLevel::kWarning, "refused {}: {}", request.peer_address(),
      taken.error().message);
  refuse(request, taken.error());
}

void Server::refuse(fabric::Request& request, const Error& cause) {
  limiter_.count_refusal(cause.code);
  request.reject(cause.message, cause.code);
}

Result<> Server::accept(fabric::Request& request, bool of_other_user) {
  const auto hello = protocol::parse_hello(request.private_data());
  if (!hello && hello.error().code == Errc::kProtocol) {
    return fail(Errc::kProtocol,
                "this is a target, which speaks only farblock's block protocol; open a disk on it");
  }
  FARBLOCK_TRY(hello);
  auto slot = limiter_.acquire(request.key_name());
  FARBLOCK_TRY(slot);
  const ConnectionId id{context.worker_index, ++context.last_connection};
  const auto role = static_cast<protocol::Role>(hello->role.get());
  if (role == protocol::Role::kControl) {
    auto control =
        std::make_unique<ControlConnection>(poll_group_of(request), id, std::move(*slot));
    FARBLOCK_TRY(control->accept(request));
    controls_.emplace(id, std::move(control));
    if (of_other_user) other_users_.insert(id);
    return {};
  }
  if (role != protocol::Role::kQueue) {
    return fail(Errc::kUnsupported, "its greeting has the unknown role {}", hello->role.get());
  }
  if (hello->depth == 0 || hello->depth > protocol::kMaxDepth) {
    return fail(Errc::kInvalidArgument, "a queue's depth is 1 to {}, not {}", protocol::kMaxDepth,
                hello->depth.get());
  }
  post_event([id, session = hello->session, key = request.key()](ControlPlane& control) {
    control.handler.on_queue_request(id, session, key);
  });
  pending_.emplace(id, PendingQueue{std::move(request), hello->depth, std::move(*slot)});
  ++queue_count_;
  return {};
}

void Server::admit(ConnectionId id, const Result<exports::QueueGrant>& grant) {
  PendingQueue pending = std::move(pending_.extract(id).mapped());
  PollGroup& group = poll_group_of(pending.request);
  group.wake();
  if (!grant) {
    log(settings.log, LogLevel::kInfo, "refused a queue of {}: {}", pending.request.peer_address(),
        grant.error().message);
    refuse(pending.request, grant.error());
    --queue_count_;
    return;
  }
  Session& session = sessions_[grant->session];
  if (!session.staging) session.staging = std::make_shared<exports::StagingQuota>(context.staging);
  auto& queue = session.queues[id] =
      std::make_unique<IoQueue>(group, id, *grant, pending.depth, session, std::move(pending.slot));
  queue->accept(pending.request);
  if (draining_) queue->drain();
}

void Server::retire_control(ConnectionId id) {
  context.loop.post([this, id] {
    controls_.erase(id);
    other_users_.erase(id);
  });
}

void Server::retire_queue(std::uint64_t session, ConnectionId id) {
  context.loop.post([this, session, id] {
    auto& queues = sessions_.at(session).queues;
    std::erase(active_, queues.at(id).get());
    queues.erase(id);
    if (queues.empty()) sessions_.erase(session);
    --queue_count_;
    post_event([session](ControlPlane& control) { control.sessions.on_queue_closed(session); });
  });
}

void Server::reply(ConnectionId id, const protocol::Control& reply) {
  if (const auto found = controls_.find(id); found != controls_.end()) found->second->send(reply);
}

void Server::hang_up(ConnectionId id) {
  if (const auto found = controls_.find(id); found != controls_.end()) found->second->hang_up();
}

void Server::close_queues(std::uint64_t session) {
  const auto found = sessions_.find(session);
  if (found == sessions_.end()) return;
  for (const auto& [id, queue] : found->second.queues) queue->close();
}

void Server::close_all_queues() {
  for (const auto& session : sessions_) close_queues(session.first);
}

void Server::drain() {
  draining_ = true;
  for (const auto& session : sessions_) {
    for (const auto& [id, queue] : session.second.queues) queue->drain();
  }
}

}  // namespace farblock::target::native
