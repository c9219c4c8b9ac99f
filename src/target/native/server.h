// The native protocol on one worker: accepts connections and owns them.
#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "export/io_context.h"
#include "export/session.h"
#include "farblock/fabric.h"
#include "protocol/native/control.h"
#include "target/connection_limiter.h"
#include "target/native/pool_steps.h"
#include "target/native/segment_lists.h"

namespace farblock::target {

using exports::ConnectionId;

namespace native {

class ControlConnection;
class IoQueue;
class Server;

/// Polls one worker's connections in one fabric domain. Thread: the worker's.
struct PollGroup final : os::Poller {
  PollGroup(Server& owner, os::Loop& own_loop, std::size_t index,
            std::unique_ptr<fabric::Worker> worker)
      : server(owner), loop(own_loop), domain_index(index), fabric(std::move(worker)) {}

  /// Polls the fabric, and then has the server advance the requests that have arrived.
  bool poll() override;
  bool arm() override { return fabric->arm(); }
  /// Call this after using `fabric` or one of its endpoints from outside poll().
  void wake() { loop.wake(*this); }

  Server& server;
  os::Loop& loop;
  const std::size_t domain_index;
  const std::unique_ptr<fabric::Worker> fabric;
};

/// Thread: the worker's, unless a call says otherwise.
class Server {
 public:
  /// What the queues of one session share on this worker.
  struct Session {
    std::shared_ptr<exports::StagingQuota> staging;
    SegmentLists segment_lists;
    std::map<ConnectionId, std::unique_ptr<IoQueue>> queues;
  };

  /// The first three arguments must outlive the server.
  Server(exports::IoContext& io_context, const Settings& target_settings,
         ConnectionLimiter& limiter, PostEvent post);
  ~Server();
  /// Adds a poll group. Call this for each domain, in order, before anything else.
  Result<> add(const fabric::Domain& domain);
  std::deque<PollGroup>& poll_groups() { return poll_groups_; }
  bool advance();

  /// Any thread.
  [[nodiscard]] fabric::Worker& fabric(std::size_t domain) const {
    return *poll_groups_[domain].fabric;
  }
  [[nodiscard]] unsigned queue_count() const { return queue_count_.load(); }

  /// For a listener. `loopback_port` is its address, if that is on loopback.
  void on_request(fabric::Request request, const std::optional<os::IpAddress>& loopback_port = {});
  /// Sets whether other users may connect over loopback with no key. If not, their sessions end.
  void admit_other_users(bool admitted);

  // For the control thread's tasks.
  void reply(ConnectionId id, const protocol::Control& reply);
  void hang_up(ConnectionId id);
  /// Accepts or refuses a queue that was reported with on_queue_request().
  void admit(ConnectionId id, const Result<exports::QueueGrant>& grant);
  void close_queues(std::uint64_t session);
  void close_all_queues();
  /// Each queue, also a later one, closes once it has answered the requests that it has taken.
  void drain();

  // For the connections. One that is retired is destroyed later.
  void activate(IoQueue& queue) { active_.push_back(&queue); }
  void retire_control(ConnectionId id);
  void retire_queue(std::uint64_t session, ConnectionId id);

  exports::IoContext& context;
  const Settings& settings;
  const PostEvent post_event;

 private:
  struct PendingQueue {
    fabric::Request request;
    std::uint32_t depth;
    ConnectionLimiter::Slot slot;
  };

  PollGroup& poll_group_of(const fabric::Request& request);
  Result<> accept(fabric::Request& request, bool of_other_user);
  void refuse(fabric::Request& request, const Error& cause);

  ConnectionLimiter& limiter_;
  std::map<ConnectionId, std::unique_ptr<ControlConnection>> controls_;
  std::set<ConnectionId> other_users_;  // A part of `controls_`.
  std::map<std::uint64_t, Session> sessions_;
  std::map<ConnectionId, PendingQueue> pending_;  // They wait for admit().
  std::vector<IoQueue*> active_;
  bool draining_ = false;
  bool admits_other_users_ = false;
  std::atomic<unsigned> queue_count_{0};
  std::deque<PollGroup> poll_groups_;  // Destroyed first: their endpoints point at the connections.
};

}  // namespace native
}  // namespace farblock::target
